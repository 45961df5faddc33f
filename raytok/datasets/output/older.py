"""Reads what format versions 1 and 2 stored. They gave a shard no id, and numbered the parts
0, 1, 2... once they knew how many shards each stream before them had."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from typing import Any

from raytok.datasets.records import Record, ShardId, digest, sortable

_WIDTHS = range(5, 16)


def manifest(stored: dict[str, Any]) -> dict[str, Any]:
    # After an append, the names could have two widths, and the records were then out of order.
    records = sorted(stored["shards"], key=lambda record: _numbers(record["name"]))
    settled = stored.get("settled", {"shards": 0})["shards"]
    shards = [record | {"id": [number, 0]} for number, record in enumerate(records[:settled])]
    shards += map(_with_id, records[settled:])
    return stored | {"shards": shards, "digest": digest(records)}


def journal_entry(stored: dict[str, Any]) -> dict[str, Any]:
    return stored | {"type": "done", "record": _with_id(stored["record"])}


def _with_id(record: dict[str, Any]) -> dict[str, Any]:
    return record | {"id": ShardId(*_numbers(record.get("planned", record["name"])))}


def _numbers(name: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", name)]


def is_plan(stored_digest: str, bounds: Sequence[object], first_number: int) -> bool:
    """The digest covered the shards' names too, whose width was a guess."""
    shards = list(enumerate(bounds, first_number))
    plans = ([(f"part-{n:0{width}}", slices) for n, slices in shards] for width in _WIDTHS)
    return stored_digest in map(digest, plans)


class Names:
    """Names the shards that a folder lacks, so that they sort among the parts that it has.

    A shard's own name does that, unless the parts were numbered in the older way. The shard then
    takes the name of the last such part before it, and adds its id.
    """

    def __init__(self, records: Sequence[Record], settled: int) -> None:
        is_older = any(record.name != record.id.name for record in records[settled:])
        self._numbered = [record for record in records if is_older and "x" not in record.name]

    def of(self, shard: ShardId) -> str:
        if not self._numbered:
            return shard.name
        before = bisect_right(self._numbered, shard, key=lambda record: record.id)
        if before and self._numbered[before - 1].id == shard:
            return self._numbered[before - 1].name
        lowest = re.sub(r"\d", "0", self._numbered[0].name)
        stem = self._numbered[before - 1].name if before else lowest
        return f"{stem}x{sortable(shard.number)}x{sortable(shard.cut)}"
