"""Appending: which inputs a folder holds already, and which are still to be planned.

A manifest's `settled` counts the inputs and the shards from before the last append. Those are never
planned or read again, so their files need not exist any more.
"""

import os
from collections import defaultdict
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from raytok.datasets.locations import InputFile
from raytok.datasets.output.manifest import Input, Manifest, Settled
from raytok.datasets.output.store import Store
from raytok.datasets.plan.inputs import expand
from raytok.datasets.plan.shards import Plan, reading
from raytok.datasets.readers.kept import unify
from raytok.errors import DatasetError

SAMPLE_BYTES = 16 * 1024


def pinned_revisions(old: Manifest | None, append: bool) -> dict[str, str]:
    """Of the files from the hub that this run carries on with, by their names."""
    if not old or (append and old.complete):
        return {}
    last = old.inputs[old.settled.inputs if old.settled else 0 :]
    return {each.name: each.revision for each in last if each.revision}


def divide_inputs(
    files: list[InputFile], old: Manifest | None, append: bool
) -> tuple[list[InputFile], list[Input], Settled | None]:
    """The files to plan, and what the manifest is to say about the inputs."""
    described = [
        Input(f.name, f.size, f.modified_ns, None, _sample(f), f.revision, f.content) for f in files
    ]
    given = {each.name: each for each in described}
    known = [each.name for each in old.inputs] if old else []
    settled = old.settled if old and (append or list(given) == known) else None
    if old and append and old.complete:
        last = known[settled.inputs if settled else 0 :]
        if given.keys() - known or set(last) - given.keys():  # else it is the same command again
            settled = Settled(len(known), len(old.shards))
    if not (old and settled):
        return files, described, None
    earlier = [given.get(each.name, each) for each in old.inputs[: settled.inputs]]
    names = {each.name for each in earlier}
    new = [each for each in described if each.name not in names]
    _refuse_copies(new, earlier)
    return [file for file in files if file.name not in names], earlier + new, settled


def _sample(file: InputFile) -> str | None:
    """A hash of both its ends, by which a copy is known. A remote file is downloaded only once."""
    if file.root:
        return None
    with reading(file), file.open() as opened:
        starts = 0, max(file.size - SAMPLE_BYTES, 0)
        return xxhash.xxh3_64_hexdigest(b"".join(opened.read_at(SAMPLE_BYTES, at) for at in starts))


def _sample_if_there(earlier: Input) -> str | None:
    """Format version 1 noted none."""
    is_there = os.path.isfile(earlier.name) and os.path.getsize(earlier.name) == earlier.size
    return _sample(expand(earlier.name, "text")[0]) if is_there else None


def _refuse_copies(new: list[Input], earlier: list[Input]) -> None:
    by_size = defaultdict(list)
    for each in earlier:
        by_size[each.size].append(each)
    for file in new:
        for other in by_size[file.size] if file.size else ():
            if file.content and other.content:
                is_a_copy = file.content == other.content
            elif file.sample and (sample := other.sample or _sample_if_there(other)):
                is_a_copy = file.sample == sample
            else:
                has_its_name = os.path.basename(file.name) == os.path.basename(other.name)
                is_a_copy = has_its_name or file.modified_ns == other.modified_ns
            if is_a_copy:
                raise DatasetError(
                    f"{file.name} looks like a copy of {other.name}, which the folder holds "
                    "already; append only the new files"
                )


def with_earlier_types(plan: Plan, store: Store, name: str) -> Plan:
    """Every part must have the schema of the one called `name`."""
    with store.open(name) as file:
        schema = (
            pq.read_schema(file) if name.endswith(".parquet") else pa.ipc.open_file(file).schema
        )
    for field in plan.kept:
        if unify(earlier := schema.field(field.name).type, field.type) != earlier:
            raise DatasetError(
                f'the kept column "{field.name}" is {field.type} in the new input, and {earlier} '
                f"in {store}; write it to another folder"
            )
    return replace(plan, kept=pa.schema(map(schema.field, plan.kept.names)))
