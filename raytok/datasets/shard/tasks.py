"""Encodes one shard, from its input files to drafts of its output files. Runs on a worker."""

import json
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np
import pyarrow as pa

from raytok.core.core import Core
from raytok.data.rows import Rows
from raytok.datasets.backlog import Task
from raytok.datasets.formats import TABLE_FORMATS
from raytok.datasets.options import JobOptions
from raytok.datasets.output.drafts import BAD_ROWS, Draft, Drafts
from raytok.datasets.output.journal import Done, Outline
from raytok.datasets.plan.shards import Plan, Shard
from raytok.datasets.plan.streams import shards_of
from raytok.datasets.plan.types import NOTHING_KEPT, Kept
from raytok.datasets.records import Record
from raytok.datasets.runner import Runner, run_each
from raytok.datasets.shard.batches import Checked
from raytok.datasets.shard.overlap import read_ahead, write_behind
from raytok.datasets.shard.reader import ShardReader, place_name
from raytok.datasets.writers import format_called, paths_of
from raytok.datasets.writers.writer import Vocabulary
from raytok.errors import DatasetError, EngineError, InputError, message_of
from raytok.training.encoding import Encoded, encode_rows
from raytok.training.recipe import Holds, Recipe


def encode_shard(
    core: Core, recipe: Recipe[JobOptions], kept: Kept, shard: Shard, drafts: Drafts
) -> Draft:
    reader, counts = ShardReader(shard, recipe.options, kept, core, recipe.holds), Counter[str]()
    schema = pa.schema([*kept.schema, *recipe.fields])
    vocabulary = Vocabulary(core.spec.name, core.reference.id_limit)
    with drafts.attempt(shard.id.name) as (folder, attempt):
        paths = paths_of(folder / shard.id.name, recipe.options.format)
        writer = format_called(recipe.options.format).writer(paths, schema, vocabulary)
        # A CPU engine has only the core that would read and write.
        with closing(writer), (write_behind if core.gpu else nullcontext)(writer.write) as write:
            batches = read_ahead(reader) if core.gpu else reader
            for checked, encoded in encode_batches(core, recipe, batches, reader):
                write(encoded.columns, checked.nulls, checked.kept)
                counts.update(encoded.counts)
        if reader.rejected:
            reader.rejected.sort(key=lambda row: (row["slice"], row["place"]))
            (folder / BAD_ROWS).write_text(json.dumps(reader.rejected))
        # Megatron and datatrove map their files, and an empty one cannot be mapped.
        is_empty = not counts["tokens"] and recipe.options.format not in TABLE_FORMATS
        files = [] if is_empty else writer.describe(paths)
    counts.update(rejected=len(reader.rejected), surrogates=reader.surrogates)
    slices = outline(shard) if shard.slices[0].tape else []
    return Draft(attempt, Done(Record.of(shard.id, files, counts), reader.extents, slices))


def outline(shard: Shard) -> Outline:
    return [(part.file.name, place_name(part), part.start) for part in shard.slices]


def by_first_rows(recipe: Recipe[JobOptions], runner: Runner, plan: Plan) -> Recipe[JobOptions]:
    """Returns the recipe with what its column's strings hold, where they could hold either."""
    options = recipe.options
    for shard in plan.shards if options.takes_text and not options.is_corpus else ():
        task = Task(shard.id.name, partial(_judge_first_rows, options=options, planned=shard))
        [(has_rows, holds)] = run_each(runner, [task])
        if has_rows:
            return replace(recipe, holds=holds)
    return recipe


def _judge_first_rows(core: Core, options: JobOptions, planned: Shard) -> tuple[bool, Holds | None]:
    for shard in shards_of(planned, options):
        reader = ShardReader(shard, replace(options, skip_bad_rows=True), NOTHING_KEPT, core)
        values = reader.first_values()
        if values:
            return True, reader.what_it_holds(values)
    return False, None


def try_first_rows(core: Core, recipe: Recipe[JobOptions], planned: Shard) -> bool:
    """Encodes the first batch, and returns whether there is a row. Raises if that fails, or if
    every row of the first shard that has any is skipped as bad."""
    for shard in shards_of(planned, recipe.options):
        reader = ShardReader(shard, recipe.options, NOTHING_KEPT, core, recipe.holds)
        has_rows = False
        for checked, encoded in encode_batches(core, recipe, reader.as_read(), reader):
            if len(checked.documents):
                return True
            has_rows |= bool(encoded.dropped.any())
        if reader.rejected:
            row = reader.rejected[0]
            place = reader.locate(row["slice"], row["place"])
            raise DatasetError(f"{place}: {row['cause']}; every row of the first shard is bad")
        if has_rows:
            return True
    return False


def is_cut_as_before(core: Core, options: JobOptions, stream: Shard, done: dict[int, Done]) -> bool:
    """Checks that the finished shards of a stream begin and end where this release cuts it."""
    checked = 0
    for shard in islice(shards_of(stream, options), max(done) + 1):
        entry = done.get(shard.id.cut)
        if entry is None:
            continue
        if [start for *_, start in entry.slices] != [part.start for part in shard.slices]:
            return False
        if shard.id.cut + 1 not in done:  # else that one's start shows where this one ends
            reader = ShardReader(shard, replace(options, skip_bad_rows=True), NOTHING_KEPT, core)
            deque(reader.as_read(), maxlen=0)
            if reader.extents != entry.extents:
                return False
        checked += 1
    return checked == len(done)


def encode_batches(
    core: Core, recipe: Recipe[JobOptions], batches: Iterable[Checked], reader: ShardReader
) -> Iterator[tuple[Checked, Encoded]]:
    """Gives each batch with its ids. It leaves out the rows that are dropped, and those that cannot
    be encoded: even the reference fails on 10 MB of spaces."""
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
            reader.reject(place, message_of(error), checked.documents.row(row).tobytes(), index)
    columns = [
        Rows.concatenate(each.columns[index] for each in results.values())
        for index in range(len(recipe.fields))
    ]
    counts = sum((each.counts for each in results.values()), Counter[str]())
    dropped = np.array([each.dropped[0] for each in results.values()], bool)
    return checked.take(list(results)), Encoded(columns, counts, dropped)
