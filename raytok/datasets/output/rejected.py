"""`_rejected.jsonl`: the bad rows of all of a folder's shards."""

import json
from collections.abc import Iterator, Mapping

from raytok.datasets.output.folder import REJECTED, OutputFolder, bad_rows_of
from raytok.datasets.output.journal import Outline


def rejected_rows(
    folder: OutputFolder, planned: Mapping[int, Outline], settled: int
) -> Iterator[bytes]:
    """Gives the file's lines. A worker numbers a row within its slice, because it cannot know how
    many came before. Only now are the slices' extents there to be added up."""
    records = folder.records
    if earlier := sum(record.rejected for record in records[:settled]):
        yield from (folder.store.read(REJECTED) or b"").splitlines(keepends=True)[:earlier]
    passed = 0
    for record in records[settled:]:
        entry, firsts = folder.done[record.id], []
        slices = entry.slices or planned[record.id.number]
        for (_, _, start), extent in zip(slices, entry.extents, strict=True):
            firsts.append(passed if start else 0)
            passed = firsts[-1] + extent
        if not record.rejected:
            continue
        for row in json.loads(folder.store.open(bad_rows_of(record)).read()):
            file, place_name, _ = slices[row["slice"]]
            found = {"file": file, place_name: firsts[row["slice"]] + row["place"]}
            found |= {"cause": row["cause"], "content": row["content"]}
            yield json.dumps(found).encode() + b"\n"
