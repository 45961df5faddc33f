"""An output folder while a job writes to it.

Workers write only drafts, under `_work`. The job that holds the lock notes each finished shard
in a journal and then moves its files into place. So a part is either whole or absent, and a
worker that outlives its job can damage nothing.
"""

import contextlib
import json
import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from msgspec.structs import replace

from raytok.datasets.formats import OUTPUT_FORMATS
from raytok.datasets.output.drafts import Drafts
from raytok.datasets.output.manifest import (
    MANIFEST,
    OTHER_INPUTS,
    Manifest,
    Settled,
    first_difference,
    is_there,
    read_manifest,
    write_manifest,
)
from raytok.datasets.output.store import REMOTE_THREADS, Store
from raytok.errors import DatasetError
from raytok.options import option

REJECTED = "_rejected.jsonl"
WORK = "_work"

Entry = dict[str, Any]
"""What a task returned: its shard's `record` for the manifest, and whatever else the job needs."""

_JOURNAL = f"{WORK}/journal.jsonl"
_EXTENSIONS = (re.escape(end) for each in OUTPUT_FORMATS.values() for end in each.extensions)
_PART = re.compile(rf"part-\d+({'|'.join(_EXTENSIONS)})")


class OutputFolder:
    """Use it only while its store is locked. It changes nothing before `begin`."""

    def __init__(
        self,
        store: Store,
        identity: Manifest,
        overwrite: bool,
        restate: Callable[[Manifest], Manifest] = lambda old: old,
    ) -> None:
        """`restate` gives an older manifest as this release would have written it."""
        self.store, self._identity = store, identity
        self.drafts = Drafts(store, f"{WORK}/drafts-{os.urandom(6).hex()}")
        self.old = read_manifest(store)
        self.entries = self._read_entries(self.old) if self.old else {}
        self._sizes = store.sizes()
        self._in_place: dict[str, bool] = {}

        own = {file["name"] for e in self.entries.values() for file in e["record"]["files"]}
        for name in sorted(self._sizes):
            reserved = not self.old and name in (WORK, REJECTED)
            if reserved or (_PART.fullmatch(name) and name not in own):
                raise DatasetError(
                    f"{store} holds {name}, which no {MANIFEST} lists; "
                    "move it or choose another folder"
                )
        self.is_resumed = self.old is not None and not overwrite and self._agrees(restate(self.old))

    def _agrees(self, old: Manifest) -> bool:
        """Raises if starting again would lose documents that the caller has not given up."""
        if not (change := first_difference(old, self._identity)):
            return True
        if settled := self._identity.settled:  # only an unfinished append is started again
            pair = (
                replace(each, inputs=each.inputs[: settled.inputs])
                for each in (old, self._identity)
            )
            change = first_difference(*pair)
        if change and self.has_documents:
            raise self._refusal(change)
        return False

    @property
    def has_documents(self) -> bool:
        return any(e["record"]["documents"] or e["record"]["nulls"] for e in self.entries.values())

    def _refusal(self, change: str) -> DatasetError:
        advice = f"choose another folder, or pass {option('overwrite', True)} to start again"
        if self._identity.settled:  # starting again would lose what is being added to
            advice = "append only what fits it, or choose another folder"
        elif change.startswith(OTHER_INPUTS) and self.old and not self.old.is_packed:
            when = "" if self.old.complete else " once it is finished"
            advice = f"pass {option('append', True)} to add to it{when}, or choose another folder"
        return DatasetError(f"{self.store} was made with {change}; {advice}")

    def _read_entries(self, old: Manifest) -> dict[str, Entry]:
        entries = {record["name"]: {"record": record} for record in old.shards}
        return entries | {
            entry["record"]["name"]: entry for entry in read_notes(self.store, _JOURNAL)
        }

    def begin(self, plan_digest: str, streams: bool = False) -> set[str]:
        """Returns the names of the shards that are finished already."""
        self._identity = replace(self._identity, plan=plan_digest, streams=streams)
        for name, entry in self._settled.items():
            if not self._is_in_place(entry):
                raise DatasetError(
                    f"{self.store}/{name} is missing or damaged, and is from before an append; "
                    f"restore it, or pass {option('overwrite', True)} and all the inputs"
                )
        if self.old and self.is_resumed and self.old.plan != plan_digest:
            if self.entries and not self._settled:
                raise self._refusal("a release of raytok that laid the input out otherwise")
            self.is_resumed = False
        if not self.is_resumed:
            self.discard()
        if not (self.old and self.is_resumed and self.old.complete):
            self._write(complete=False)
        for name in (self.store / WORK).sizes():
            if name.startswith("drafts-"):
                (self.store / WORK / name).remove_all()
        self.drafts.open()
        return {name for name, entry in self.entries.items() if self._is_in_place(entry)}

    @property
    def _settled(self) -> dict[str, Entry]:
        """The shards from before an append."""
        records = self.old.shards if self.old else []
        count = (self._identity.settled or Settled()).shards
        return {record["name"]: {"record": record} for record in records[:count]}

    @property
    def staying(self) -> list[str]:
        """The shards that `begin` will keep."""
        entries = self.entries if self.is_resumed else self._settled
        return [name for name, entry in entries.items() if self._is_in_place(entry)]

    def discard(self) -> None:
        """All that raytok wrote, but the manifest and what is settled."""
        settled = self._settled
        for name in self.entries.keys() - settled.keys():
            for file in self.entries[name]["record"]["files"]:
                self.store.remove(file["name"])
        if not settled:
            self.store.remove(REJECTED)
        (self.store / WORK).remove_all()
        self.entries = settled

    def _is_in_place(self, entry: Entry) -> bool:
        record = entry["record"]
        if record["name"] not in self._in_place:
            self._in_place[record["name"]] = all(
                is_there(self.store, self._sizes, file) for file in record["files"]
            )
        return self._in_place[record["name"]]

    @contextlib.contextmanager
    def committing(self) -> Iterator[Callable[[Entry], None]]:
        """Gives what takes in a task's result. A bucket moves files slowly, so there that goes on
        behind. However the block ends, the finished shards are kept and the drafts are not."""
        moves: deque[Future[None]] = deque()

        def commit_behind(entry: Entry) -> None:
            moves.append(threads.submit(self._commit, entry))
            while moves and (moves[0].done() or len(moves) > 2 * REMOTE_THREADS):
                moves.popleft().result()

        try:
            with ThreadPoolExecutor(REMOTE_THREADS, "raytok-move") as threads:
                yield commit_behind if self.store.is_remote else self._commit
                for move in moves:
                    move.result()
        finally:
            self.abandon()

    def make_durable(self, entry: Entry) -> None:
        """Here, so that the worker need not wait for it."""
        for draft, _ in _moves(entry):
            self.store.make_durable(draft)

    def _commit(self, entry: Entry) -> None:
        record, moves = entry["record"], _moves(entry)
        self.store.check_lock()
        self.make_durable(entry)
        if record["rejected"]:
            self.store.move(*moves.pop())
        del entry["drafts"]
        self.store.add_line(_JOURNAL, json.dumps(entry).encode())
        self.entries[record["name"]] = entry
        for move in moves:
            self.store.move(*move)

    def finish(self, rejected_rows: Iterable[bytes] = (), **others: Any) -> None:
        """`others` go into the manifest."""
        self.store.check_lock()
        # Once a job has been complete, its rejected rows are already gathered.
        gathered = self.is_resumed and self.old is not None and self.old.complete
        if any(entry["record"]["rejected"] for entry in self.entries.values()) and not gathered:
            self.store.write(REJECTED, rejected_rows)
        self._identity = replace(self._identity, **others)
        self._write(complete=True)
        (self.store / WORK).remove_all()

    def abandon(self) -> None:
        with contextlib.suppress(OSError):
            (self.store / self.drafts.name).remove_all()

    @property
    def records(self) -> list[dict[str, Any]]:
        names = sorted(self.entries, key=lambda name: (len(name), name))
        return [self.entries[name]["record"] for name in names]

    def _write(self, complete: bool) -> None:
        write_manifest(self.store, replace(self._identity, complete=complete, shards=self.records))


def _moves(entry: Entry) -> list[tuple[str, str]]:
    """Each draft, and where it goes. The rejected rows are last."""
    record, drafts = entry["record"], entry["drafts"]
    stem = f"{drafts}/{record.get('planned', record['name'])}"
    names = (file["name"] for file in record["files"])
    rejected = f"{drafts}/rejected.json", f"{WORK}/{record['name']}.rejected"
    moves = [(stem + name.removeprefix(record["name"]), name) for name in names]
    return moves + [rejected] * bool(record["rejected"])


def read_notes(store: Store, name: str) -> Iterator[Any]:
    for line in store.lines(name):
        with contextlib.suppress(ValueError):  # cut short by a crash or a full disk
            yield json.loads(line)
