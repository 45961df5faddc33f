"""Numbers a job's parts, and knows which of its shards are done.

A part's number is known only once every stream before it has ended. Until then its files wait
under `_work`, with a note, so that an interruption loses none of them.
"""

import json
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from raytok.datasets.backlog import Streamed
from raytok.datasets.output.drafts import MARKER, Drafts
from raytok.datasets.output.folder import WORK, Entry, OutputFolder, read_notes
from raytok.datasets.output.manifest import is_there
from raytok.datasets.plan.shards import Plan

_NOTES = f"{WORK}/waiting.jsonl"


class Numbering:
    """In a plan with streams, a record's `planned` is the name of the shard that it was made of."""

    def __init__(self, folder: OutputFolder, plan: Plan, first: int, finished: set[str]) -> None:
        """`first` is the number of the plan's first part."""
        self._folder, self._store, self._plan = folder, folder.store, plan
        self._has_streams = any(shard.is_stream for shard in plan.shards)
        self.drafts = Drafts(self._store, f"{WORK}/waiting") if self._has_streams else folder.drafts
        self.done: defaultdict[str, set[int]] = defaultdict(set)
        self.resumed: list[dict[str, Any]] = []
        self._counts = {shard.name: 1 for shard in plan.shards if not shard.is_stream}
        self._starts, self._next = dict[str, int](), first
        self._waiting: defaultdict[str, dict[int, Entry]] = defaultdict(dict)

        is_complete = folder.is_resumed and folder.old and folder.old.complete
        for record in folder.records[first:]:
            name, number = _place(record)
            if is_complete:
                self._counts[name] = number + 1
            if record["name"] in finished:
                self.done[name].add(number)
                self.resumed.append(record)
        if self._has_streams:
            self._take_up_notes()

    def _take_up_notes(self) -> None:
        attempts = set((self._store / self.drafts.name).sizes()) - {MARKER}
        for note in read_notes(self._store, _NOTES):
            if "count" in note:
                self._counts[note["stream"]] = note["count"]
                continue
            name, number = _place(record := note["record"])
            if number not in self.done[name] and self._is_whole(note):
                self.done[name].add(number)
                self.resumed.append(record)
                self._waiting[name][number] = note
                attempts.discard(note["drafts"].rpartition("/")[2])
        for attempt in attempts:
            (self._store / self.drafts.name / attempt).remove_all()
        self.drafts.open()

    def _is_whole(self, entry: Entry) -> bool:
        sizes, record = (store := self._store / entry["drafts"]).sizes(), entry["record"]
        has_rejected = not record["rejected"] or "rejected.json" in sizes
        return has_rejected and all(is_there(store, sizes, file) for file in record["files"])

    def is_done(self, name: str) -> bool:
        return len(self.done[name]) == self._counts.get(name)

    def take(self, result: Entry | Streamed, commit: Callable[[Entry], None]) -> None:
        if isinstance(result, Streamed) and result.result is None:
            self._counts[result.stream] = result.number
            self._note({"stream": result.stream, "count": result.number})
        else:
            entry = result.result if isinstance(result, Streamed) else result
            if self._has_streams:
                entry["record"]["planned"] = entry["record"]["name"]
            name, number = _place(entry["record"])
            self._waiting[name][number] = entry
            if name not in self._starts:
                self._folder.make_durable(entry)
                self._note(entry)
        self.release(commit)

    def _note(self, note: dict[str, Any]) -> None:
        self._store.check_lock()
        self._store.add_line(_NOTES, json.dumps(note).encode())

    def release(self, commit: Callable[[Entry], None]) -> None:
        """Commits each part whose number is known by now."""
        shards = self._plan.shards
        while (known := len(self._starts)) < len(shards):
            if known and shards[known - 1].name not in self._counts:
                break
            self._next += self._counts[shards[known - 1].name] if known else 0
            self._starts[shards[known].name] = self._next
        for name in self._waiting.keys() & self._starts.keys():
            for number, entry in self._waiting.pop(name).items():
                final = f"part-{self._starts[name] + number:0{len(name) - len('part-')}}"
                planned = (record := entry["record"])["name"]
                for named in record, *record["files"]:
                    named["name"] = named["name"].replace(planned, final)
                commit(entry)


def _place(record: dict[str, Any]) -> tuple[str, int]:
    prefix, planned, *number = record.get("planned", record["name"]).split("-")
    return f"{prefix}-{planned}", int(number[0]) if number else 0
