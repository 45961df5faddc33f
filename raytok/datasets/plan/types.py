"""Settles the types of the kept columns, which must be the same in every part.

JSON has no schema, and reading all of it first would download it twice. So a job guesses from the
first rows, and reads everything only when a later row proves the guess wrong.
"""

from collections.abc import Sequence
from functools import partial, reduce
from typing import NamedTuple

import pyarrow as pa

from raytok.datasets.options import JobOptions
from raytok.datasets.plan.shards import Plan, Shard, Types, reading_unchanged
from raytok.datasets.plan.streams import task_of
from raytok.datasets.readers.jsonl import JSONL
from raytok.datasets.readers.kept import unify
from raytok.datasets.records import End, ShardId
from raytok.datasets.runner import Runner, run_all
from raytok.errors import DatasetError


class Kept(NamedTuple):
    schema: pa.Schema
    is_from_json: bool = False
    is_a_guess: bool = False


NOTHING_KEPT = Kept(pa.schema([]))


def guess_types(runner: Runner, plan: Plan, options: JobOptions) -> Kept:
    if not options.keep:
        return NOTHING_KEPT
    has_them_all = set(options.keep) <= set().union(*plan.types)
    if has_them_all and any(map(_has_json, plan.shards)):
        return Kept(_unified(plan.types, options), is_from_json=True, is_a_guess=True)
    return read_types(runner, plan, options)


def read_types(runner: Runner, plan: Plan, options: JobOptions) -> Kept:
    """Has the runner read all the JSON of the plan."""
    results: list[tuple[ShardId, list[Types]] | End] = []
    read = partial(_types_in, options=options)
    shards = filter(_has_json, plan.shards)
    run_all(runner, [task_of(shard, read, options) for shard in shards], results.append)
    by_shard = dict(result for result in results if not isinstance(result, End))
    found = plan.types + [types for shard in sorted(by_shard) for types in by_shard[shard]]
    for name in options.keep if plan.shards else ():
        if not any(name in types for types in found):
            raise DatasetError(f'no row has the column "{name}"; check its name')
    return Kept(_unified(found, options), is_from_json=bool(by_shard))


def _has_json(shard: Shard) -> bool:
    return any(part.file.format == "jsonl" for part in shard.slices)


def _types_in(_: object, shard: Shard, options: JobOptions) -> tuple[ShardId, list[Types]]:
    found = []
    for part in shard.slices:
        if part.file.format == "jsonl":
            with reading_unchanged(part.file):
                found.append(JSONL.types(part, options))
    return shard.id, found


def _unified(found: Sequence[Types], options: JobOptions) -> pa.Schema:
    def type_of(name: str) -> pa.DataType:
        return reduce(unify, (types[name] for types in found if name in types), pa.null())

    return pa.schema({name: type_of(name) for name in options.keep})
