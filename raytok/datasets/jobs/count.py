"""Counts the tokens that a file job would write, and writes nothing."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from raytok.core.core import Core
from raytok.data.rows import Offsets
from raytok.datasets.backlog import Streamed
from raytok.datasets.jobs.lengths import Lengths, lengths_of, summarize
from raytok.datasets.jobs.planner import plan_on, streaming_if_possible
from raytok.datasets.locations import Location
from raytok.datasets.options import JobOptions
from raytok.datasets.output.manifest import DROPPED_COUNTS, FILTERED_COUNTS
from raytok.datasets.plan.inputs import expand
from raytok.datasets.plan.shards import Shard
from raytok.datasets.plan.streams import task_of
from raytok.datasets.runner import Progress, Runner, run_all
from raytok.datasets.shard.tasks import ShardContext, encode_batches
from raytok.errors import DatasetError
from raytok.loading.reference import Reference
from raytok.loading.spec import Spec
from raytok.options import option
from raytok.training.recipe import Recipe

MAX_GROUPS = 10_000

_REPORTED = ("bytes", "nulls", "rejected", "truncated")


class Tally:
    def __init__(self) -> None:
        self.counts = Counter[str]()
        self.groups: defaultdict[str, Lengths] = defaultdict(Counter)

    def add(self, result: "Tally | Streamed") -> None:
        other = (result.result or Tally()) if isinstance(result, Streamed) else result
        self.counts.update(other.counts)
        for name, lengths in other.groups.items():
            self.add_lengths(name, lengths)

    def add_lengths(self, group: str, lengths: Lengths) -> None:
        self.groups[group].update(lengths)
        if len(self.groups) > MAX_GROUPS:
            raise DatasetError(f"the {option('by')} column has more than {MAX_GROUPS:,} values")


class Count:
    def __init__(
        self,
        spec: Spec,
        reference: Reference,
        inputs: Location | Iterable[Location],
        options: JobOptions,
        by: str | None = None,
    ) -> None:
        self._recipe = Recipe.of(spec, reference, replace(options, keep=(by,) if by else ()))
        self.files, self.options = expand(inputs, options.input_format), options

    def _tally(self, runner: Runner, progress: Progress | None, streams: bool) -> Tally:
        plan, tally = plan_on(runner, self.files, options := self._recipe.options, streams), Tally()
        count = partial(_count_shard, context=ShardContext.of(self._recipe, plan))
        tasks = [task_of(shard, count, options, frozenset()) for shard in plan.shards]
        run_all(runner, tasks, tally.add, progress)
        return tally

    def run(self, runner: Runner, progress: Progress | None = None) -> dict[str, Any]:
        tally = streaming_if_possible(partial(self._tally, runner, progress))
        if tally.counts["rejected"] and not tally.counts["documents"]:
            raise DatasetError(f"every row is bad; leave {option('skip_bad_rows')} out to see why")
        everything = Counter[int]()
        for lengths in tally.groups.values():
            everything.update(lengths)
        names = _REPORTED + ("learned", "unlearned") * self._recipe.options.has_labels
        names += tuple(filter(tally.counts.get, ("unlearned", *DROPPED_COUNTS, *FILTERED_COUNTS)))
        report = summarize(everything) | {name: tally.counts[name] for name in names}
        if self._recipe.options.keep:
            report["by"] = {name: summarize(tally.groups[name]) for name in sorted(tally.groups)}
        return report


def _count_shard(core: Core, context: ShardContext, shard: Shard) -> Tally:
    tally, reader = Tally(), context.reader(core, shard)
    for checked, (columns, counts, _) in encode_batches(core, context.recipe, reader, reader):
        counted = columns[: len(context.recipe.options.token_columns)]
        lengths = np.sum([np.diff(rows.offsets) for rows in counted], axis=0)[~checked.nulls]
        tally.counts.update(counts)
        if checked.kept:
            _add_groups(tally, checked.kept[0].filter(~checked.nulls), lengths)
        else:
            tally.add_lengths("", lengths_of(lengths))
    tally.counts["rejected"] = len(reader.rejected)
    return tally


def _add_groups(tally: Tally, column: pa.Array, lengths: Offsets) -> None:
    rows = defaultdict(list)
    for row, value in enumerate(column.to_pylist()):
        is_text = not isinstance(value, bool | list | dict | None)
        text = value.decode(errors="replace") if isinstance(value, bytes) else value
        rows[str(text) if is_text else json.dumps(value, default=str)].append(row)
    for name, chosen in rows.items():
        tally.add_lengths(name, lengths_of(lengths[chosen]))
