"""Encodes one shard, from its input files to drafts of its output files. Runs on a worker."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from raytok.core.core import Core
from raytok.data.rows import Rows
from raytok.datasets.formats import TABLE_FORMATS
from raytok.datasets.options import JobOptions
from raytok.datasets.output.drafts import Drafts
from raytok.datasets.output.manifest import COUNTS
from raytok.datasets.plan.shards import Plan, Shard
from raytok.datasets.plan.streams import shards_of
from raytok.datasets.shard.batches import Checked
from raytok.datasets.shard.overlap import read_ahead, write_behind
from raytok.datasets.shard.reader import ShardReader, place_name
from raytok.datasets.writers import format_called, paths_of
from raytok.datasets.writers.writer import Vocabulary
from raytok.errors import EngineError, InputError
from raytok.training.encoding import Encoded, encode_rows
from raytok.training.recipe import Recipe


@dataclass(frozen=True)
class ShardContext:
    """What is the same for every shard of a job."""

    recipe: Recipe[JobOptions]
    plan: Plan
    """Without its shards."""

    @classmethod
    def of(cls, recipe: Recipe[JobOptions], plan: Plan) -> "ShardContext":
        return cls(recipe, replace(plan, shards=[]))

    def reader(self, core: Core, shard: Shard) -> ShardReader:
        return ShardReader(shard, self.recipe.options, self.plan, core)


def encode_shard(core: Core, context: ShardContext, shard: Shard, drafts: Drafts) -> dict[str, Any]:
    """Returns the shard's record for the manifest, and where its drafts are."""
    recipe, reader = context.recipe, context.reader(core, shard)
    schema, counts = (
        pa.schema([*context.plan.kept, *recipe.fields]),
        Counter(dict.fromkeys(COUNTS, 0)),
    )
    vocabulary = Vocabulary(core.spec.name, core.reference.id_limit)
    with drafts.attempt(shard.name) as (folder, name):
        paths = paths_of(folder / shard.name, recipe.options.format)
        writer = format_called(recipe.options.format).writer(paths, schema, vocabulary)
        # A CPU engine has only the core that would read and write.
        with closing(writer), (write_behind if core.gpu else nullcontext)(writer.write) as write:
            batches = read_ahead(reader) if core.gpu else reader
            for checked, encoded in encode_batches(core, recipe, batches, reader):
                write(encoded.columns, checked.nulls, checked.kept)
                counts.update(encoded.counts)
        if reader.rejected:
            reader.rejected.sort(key=lambda row: (row["slice"], row["place"]))
            (folder / "rejected.json").write_text(json.dumps(reader.rejected))
        # Megatron and datatrove map their files, and an empty one cannot be mapped.
        is_empty = not counts["tokens"] and recipe.options.format not in TABLE_FORMATS
        files = [] if is_empty else writer.describe(paths)
    counts.update(rejected=len(reader.rejected), surrogates=reader.surrogates)
    record = {"name": shard.name, "files": files, **counts}
    entry = {"record": record, "drafts": name, "extents": reader.extents}
    return entry | {"slices": outline(shard)} if shard.slices[0].tape else entry


def outline(shard: Shard) -> list[tuple[str, str, int]]:
    """What `_rejected.jsonl` needs of each slice. No plan has that for a stream's shards."""
    return [(part.file.name, place_name(part), part.start) for part in shard.slices]


def first_fault(core: Core, context: ShardContext, shard: Shard) -> str | None:
    """Tries the shard's first batch. If its bad rows are skipped and leave nothing, says why."""
    if not (first := next(shards_of(shard, context.recipe.options), None)):
        return None
    reader = context.reader(core, first)
    for checked, _ in encode_batches(core, context.recipe, reader.as_read(), reader):
        if len(checked.documents):
            return None
    for row in reader.rejected[:1]:
        return f"{reader.locate(row['slice'], row['place'])}: {row['cause']}"
    return None


def encode_batches(
    core: Core, recipe: Recipe[JobOptions], batches: Iterable[Checked], reader: ShardReader
) -> Iterator[tuple[Checked, Encoded]]:
    """Without the rows that are dropped, or cannot be encoded: even the reference fails on
    10 MB of spaces."""
    for checked in batches:
        try:
            encoded = encode_rows(core, recipe, checked)
        except (EngineError, InputError):
            checked, encoded = _row_by_row(core, recipe, checked, reader)
        if encoded.dropped.any():
            rows = np.flatnonzero(~encoded.dropped).tolist()
            checked = checked.take(rows)
            encoded = encoded._replace(columns=[each.take(rows) for each in encoded.columns])
        yield checked, encoded


def _row_by_row(
    core: Core, recipe: Recipe[JobOptions], checked: Checked, reader: ShardReader
) -> tuple[Checked, Encoded]:
    results = {}
    for row, (index, place) in enumerate(checked.places.tolist()):
        try:
            results[row] = encode_rows(core, recipe, checked.take([row]))
        except (EngineError, InputError) as error:
            reader.reject(place, str(error), checked.documents.row(row).tobytes(), index)
    columns = [
        Rows.concatenate(each.columns[index] for each in results.values())
        for index in range(len(recipe.fields))
    ]
    counts = sum((each.counts for each in results.values()), Counter[str]())
    dropped = np.array([each.dropped[0] for each in results.values()], bool)
    return checked.take(list(results)), Encoded(columns, counts, dropped)
