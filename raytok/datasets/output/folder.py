"""An output folder while a job writes to it.

Workers write only drafts, under `_work`. The job that holds the lock notes each finished shard
in a journal and then moves its files into place. So a part is either whole or absent, and a
worker that outlives its job can damage nothing.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from raytok.datasets.checking import place_name
from raytok.datasets.output.manifest import (
    MANIFEST,
    Manifest,
    first_difference,
    read_manifest,
    replacing,
    sync,
    write_manifest,
)
from raytok.datasets.plan import Plan
from raytok.errors import DatasetError

REJECTED = "_rejected.jsonl"

_PART = re.compile(r"part-\d+\.(parquet|arrow|bin|idx)")


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """The kernel lets go of the lock however the process ends."""
    path.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(path / "_lock").acquire(blocking=False)
    except Timeout:
        raise DatasetError(f"another job is writing to {path}") from None
    with lock:
        try:
            yield
        finally:
            (path / "_lock").unlink(missing_ok=True)


class OutputFolder:
    """Use it only while `locked`. It changes nothing before `begin`."""

    def __init__(self, path: Path, identity: Manifest, overwrite: bool) -> None:
        self._path, self._identity, self._overwrite = path, identity, overwrite
        self._work = path / "_work"
        self._journal = self._work / "journal.jsonl"
        self.drafts = self._work / f"drafts-{os.urandom(6).hex()}"
        self._old = read_manifest(path)
        self._entries = self._read_entries() if self._old else {}

        own = {file["name"] for e in self._entries.values() for file in e["record"]["files"]}
        for name in sorted(os.listdir(path)):
            reserved = not self._old and name in (self._work.name, REJECTED)
            if reserved or (_PART.fullmatch(name) and name not in own):
                raise DatasetError(
                    f"{path} holds {name}, which no {MANIFEST} lists; "
                    "move it or choose another folder"
                )
        self._own_files = own
        # A job that finished no shard has left nothing to protect.
        self._resuming = bool(self._entries) and not overwrite
        if self._old and self._resuming and (change := first_difference(self._old, identity)):
            raise self._refusal(change)

    def _refusal(self, change: str) -> DatasetError:
        return DatasetError(f"{self._path} was made with {change}; pass --overwrite to start again")

    def _read_entries(self) -> dict[str, dict[str, Any]]:
        assert self._old is not None
        entries = {record["name"]: {"record": record} for record in self._old["shards"]}
        with contextlib.suppress(FileNotFoundError):
            for line in self._journal.read_bytes().splitlines():
                with contextlib.suppress(ValueError):  # cut short by a crash or a full disk
                    entry = json.loads(line)
                    entries[entry["record"]["name"]] = entry
        return entries

    def begin(self, plan_digest: str) -> set[str]:
        """Returns the names of the shards that are finished already."""
        self._identity = self._identity | {"plan": plan_digest}
        if self._old and self._resuming:
            if self._old["plan"] != plan_digest:
                raise self._refusal("a release of raytok that divided the input otherwise")
            if not self._old["complete"]:
                self._write(complete=False)
        else:
            for name in (*self._own_files, REJECTED):
                (self._path / name).unlink(missing_ok=True)
            shutil.rmtree(self._work, ignore_errors=True)
            self._entries = {}
            self._write(complete=False)
        for stale in self._work.glob("drafts-*"):
            shutil.rmtree(stale, ignore_errors=True)
        self.drafts.mkdir(parents=True)
        return {name for name, entry in self._entries.items() if self._is_in_place(entry)}

    def _is_in_place(self, entry: dict[str, Any]) -> bool:
        paths = {self._path / file["name"]: file["size"] for file in entry["record"]["files"]}
        return all(path.is_file() and path.stat().st_size == size for path, size in paths.items())

    def commit(self, outcome: dict[str, Any]) -> None:
        """Take in what `encode_shard` returned."""
        drafts, record = Path(outcome.pop("drafts")), outcome["record"]
        for draft in drafts.iterdir():
            sync(draft)  # here, so that the worker need not wait for the disk
        if record["rejected"]:
            os.replace(drafts / "rejected.json", self._work / f"{record['name']}.rejected")
        with self._journal.open("a") as journal:
            journal.write("\n" + json.dumps(outcome))
            journal.flush()
            os.fsync(journal.fileno())
        self._entries[record["name"]] = outcome
        for file in record["files"]:
            os.replace(drafts / file["name"], self._path / file["name"])
        drafts.rmdir()

    def finish(self, plan: Plan) -> list[dict[str, Any]]:
        records = [self._entries[shard.name]["record"] for shard in plan.shards]
        # Once a job has been complete, its rejected rows are already gathered.
        gathered = self._resuming and self._old is not None and self._old["complete"]
        if any(record["rejected"] for record in records) and not gathered:
            with replacing(self._path / REJECTED) as draft, draft.open("w") as file:
                file.writelines(json.dumps(row) + "\n" for row in self._rejected_rows(plan))
        self._write(complete=True)
        shutil.rmtree(self._work, ignore_errors=True)
        return records

    def abandon(self) -> None:
        """Keep the finished shards for the next run, and give the drafts' disk space back."""
        shutil.rmtree(self.drafts, ignore_errors=True)

    def _write(self, complete: bool) -> None:
        records = [self._entries[name]["record"] for name in sorted(self._entries)]
        write_manifest(self._path, self._identity | {"complete": complete, "shards": records})

    def _rejected_rows(self, plan: Plan) -> Iterator[dict[str, Any]]:
        """Workers number lines within a slice. Only now is it known how many came before."""
        before = 0
        for shard in plan.shards:
            entry, firsts = self._entries[shard.name], []
            for part, extent in zip(shard.slices, entry["extents"], strict=True):
                firsts.append(before := before if part.start else 0)
                before += extent
            if entry["record"]["rejected"]:
                for row in json.loads((self._work / f"{shard.name}.rejected").read_text()):
                    part = shard.slices[row["slice"]]
                    yield {
                        "file": part.file.name,
                        place_name(part): firsts[row["slice"]] + row["place"],
                        "cause": row["cause"],
                        "content": row["content"],
                    }
