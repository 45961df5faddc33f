"""`_rejected.jsonl`: the bad rows of all of a folder's shards."""

import json
from collections.abc import Iterator

from raytok.datasets.output.folder import REJECTED, WORK, OutputFolder
from raytok.datasets.plan.shards import Plan
from raytok.datasets.shard.tasks import outline


def rejected_rows(folder: OutputFolder, plan: Plan, settled: int) -> Iterator[bytes]:
    """Workers number lines within a slice. Only now is it known how many came before."""
    records, planned = folder.records, {shard.name: shard for shard in plan.shards}
    if earlier := sum(record["rejected"] for record in records[:settled]):
        yield from (folder.store.read(REJECTED) or b"").splitlines(keepends=True)[:earlier]
    before = 0
    for record in records[settled:]:
        entry, firsts = folder.entries[name := record["name"]], []
        slices = entry.get("slices") or outline(planned[record.get("planned", name)])
        for (_, _, start), extent in zip(slices, entry["extents"], strict=True):
            firsts.append(before := before if start else 0)
            before += extent
        if record["rejected"]:
            for row in json.loads(folder.store.open(f"{WORK}/{name}.rejected").read()):
                file, place_name, _ = slices[row["slice"]]
                found = {"file": file, place_name: firsts[row["slice"]] + row["place"]}
                found |= {"cause": row["cause"], "content": row["content"]}
                yield json.dumps(found).encode() + b"\n"
