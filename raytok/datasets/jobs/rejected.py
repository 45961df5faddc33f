"""`_rejected.jsonl`: the bad rows of all of a folder's shards."""

import json
from collections.abc import Iterator

from raytok.datasets.output.folder import REJECTED, WORK, OutputFolder
from raytok.datasets.plan.shards import Plan
from raytok.datasets.shard.reader import place_name


def rejected_rows(folder: OutputFolder, plan: Plan) -> Iterator[bytes]:
    """Workers number lines within a slice. Only now is it known how many came before."""
    planned = {shard.name for shard in plan.shards}
    settled = (entry for name, entry in folder.entries.items() if name not in planned)
    if earlier := sum(entry["record"]["rejected"] for entry in settled):
        yield from (folder.store.read(REJECTED) or b"").splitlines(keepends=True)[:earlier]
    before = 0
    for shard in plan.shards:
        entry, firsts = folder.entries[shard.name], []
        for part, extent in zip(shard.slices, entry["extents"], strict=True):
            firsts.append(before := before if part.start else 0)
            before += extent
        if entry["record"]["rejected"]:
            for row in json.loads(folder.store.open(f"{WORK}/{shard.name}.rejected").read()):
                part = shard.slices[row["slice"]]
                place = {place_name(part): firsts[row["slice"]] + row["place"]}
                found = {"file": part.file.name, **place, "cause": row["cause"]}
                yield json.dumps(found | {"content": row["content"]}).encode() + b"\n"
