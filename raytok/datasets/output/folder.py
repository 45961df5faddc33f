"""An output folder while a job writes to it.

Workers write only drafts, under `_work`. The job that holds the lock notes each finished shard in
the journal, and then moves its files into place, under the name that they keep. So a part is either
whole or absent, and a worker that outlives its job can damage nothing.
"""

import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, Self

from msgspec import to_builtins
from msgspec.structs import replace

from raytok.datasets.formats import OUTPUT_FORMATS
from raytok.datasets.output import older
from raytok.datasets.output.drafts import BAD_ROWS, Draft, Drafts
from raytok.datasets.output.finished import is_whole
from raytok.datasets.output.journal import WORK, Done, Entry, Spilled, add_entry, read_entries
from raytok.datasets.output.manifest import MANIFEST, Manifest, read_manifest, write_manifest
from raytok.datasets.output.store import REMOTE_THREADS, Store
from raytok.datasets.records import End, Record, ShardId, digest
from raytok.errors import DatasetError

REJECTED = "_rejected.jsonl"

_EXTENSIONS = (re.escape(end) for each in OUTPUT_FORMATS.values() for end in each.extensions)
_PART = re.compile(rf"part-z*\d[\dxz]*({'|'.join(_EXTENSIONS)})")


class OutputFolder:
    """It changes nothing before `clear` or `begin`."""

    @classmethod
    @contextmanager
    def locked(cls, store: Store) -> Iterator[Self]:
        with store.writing(), store.locked():
            yield cls(store)

    def __init__(self, store: Store) -> None:
        self.store = store
        self.drafts = Drafts(store, f"{WORK}/drafts-{os.urandom(6).hex()}")
        self.old = read_manifest(store)
        """The manifest as it was found."""
        self.done: dict[ShardId, Done] = {}
        self.cuts: dict[int, int] = {}
        """How many shards each stream has, if it is known to have ended."""
        self.spills: dict[str, Spilled] = {}
        self._is_complete = bool(self.old and self.old.complete)
        self._sizes = store.sizes()
        self._in_place: dict[ShardId, bool] = {}
        if self.old:
            for entry in *map(Done, self.old.shards), *read_entries(store):
                self._take_in(entry)
        if self._is_complete:
            self.cuts = {record.id.number: record.id.cut + 1 for record in self.records}
        self._refuse_foreign_files()

    def _take_in(self, entry: Entry) -> None:
        if isinstance(entry, Done):
            self.done[entry.record.id] = entry
        elif isinstance(entry, End):
            self.cuts[entry.number] = entry.cuts
        else:
            self.spills[entry.task] = entry

    def _refuse_foreign_files(self) -> None:
        own = {file.name for record in self.records for file in record.files}
        for name in sorted(self._sizes.keys() - own):
            if _PART.fullmatch(name) or (name in (WORK, REJECTED) and not self.old):
                raise DatasetError(
                    f"{self.store} holds {name}, which no {MANIFEST} lists; "
                    "move it or choose another folder"
                )

    @property
    def records(self) -> list[Record]:
        """They are in input order, and their files may have been lost since."""
        return [self.done[shard].record for shard in sorted(self.done)]

    def has(self, record: Record) -> bool:
        """Checks that a part is in place. In a bucket that goes by size, to save a download."""
        if record.id not in self._in_place:
            self._in_place[record.id] = all(
                self._sizes.get(file.name) == file.size
                and (self.store.is_remote or is_whole(self.store, file))
                for file in record.files
            )
        return self._in_place[record.id]

    @property
    def is_whole(self) -> bool:
        return self._is_complete and all(map(self.has, self.records))

    def clear(self, kept: int = 0) -> None:
        """Removes all that raytok wrote, but for the manifest and the first `kept` parts."""
        for record in self.records[kept:]:
            for file in record.files:
                self.store.remove(file.name)
            del self.done[record.id]
        if not any(record.rejected for record in self.records):
            self.store.remove(REJECTED)
        (self.store / WORK).remove_all()
        self.cuts, self.spills, self._is_complete = {}, {}, False

    def begin(self, manifest: Manifest) -> None:
        """A complete folder stays so while a damaged part is written again."""
        self._manifest = manifest
        self._names = older.Names(self.records, manifest.settled.shards)
        if not self._is_complete:
            write_manifest(self.store, replace(manifest, shards=self.records))
        for name in (self.store / WORK).sizes():
            if name.startswith("drafts-"):
                (self.store / WORK / name).remove_all()

    def note(self, entry: Entry) -> None:
        self.store.check_lock()
        add_entry(self.store, entry)
        self._take_in(entry)

    @contextmanager
    def committing(self) -> Iterator[Callable[[Draft | End], None]]:
        """Gives what takes in a task's result. A bucket moves files slowly, so there that goes on
        behind. However the block ends, the finished parts are kept and the drafts are not."""
        moves: deque[Future[None]] = deque()

        def commit_behind(result: Draft | End) -> None:
            moves.append(threads.submit(self._commit, result))
            while moves and (moves[0].done() or len(moves) > 2 * REMOTE_THREADS):
                moves.popleft().result()

        self.drafts.open()
        try:
            with ThreadPoolExecutor(REMOTE_THREADS, "raytok-move") as threads:
                yield commit_behind if self.store.is_remote else self._commit
                for move in moves:
                    move.result()
        finally:
            self.abandon()

    def _commit(self, result: Draft | End) -> None:
        if isinstance(result, End):
            self.note(result)
            return
        drafted = result.entry.record
        record = drafted.renamed(self._names.of(drafted.id))
        drafts = [f"{result.folder}/{file.name}" for file in drafted.files]
        for draft in drafts:  # here, so that the worker need not wait for the disk
            self.store.make_durable(draft)
        if record.rejected:
            self.store.check_lock()
            self.store.make_durable(f"{result.folder}/{BAD_ROWS}")
            self.store.move(f"{result.folder}/{BAD_ROWS}", bad_rows_of(record))
        self.note(replace(result.entry, record=record))
        for draft, file in zip(drafts, record.files, strict=True):
            self.store.move(draft, file.name)
        self._in_place[record.id] = True

    def abandon(self) -> None:
        with suppress(OSError):
            (self.store / self.drafts.name).remove_all()

    def finish(self, rejected_rows: Iterable[bytes] = (), **results: Any) -> None:
        """Marks the folder as complete. The `results` go into the manifest."""
        self.store.check_lock()
        records = self.records
        if any(record.rejected for record in records) and not self._is_complete:
            self.store.write(REJECTED, rejected_rows)
        results |= {"complete": True, "shards": records, "digest": digest(to_builtins(records))}
        write_manifest(self.store, replace(self._manifest, **results))
        self.tidy()

    def tidy(self) -> None:
        (self.store / WORK).remove_all()


def bad_rows_of(record: Record) -> str:
    """Names the file in which a part's bad rows wait until the job is finished."""
    return f"{WORK}/{record.name}.rejected"
