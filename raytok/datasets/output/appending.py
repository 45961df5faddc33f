"""Appending: which inputs a folder holds already, and what the new ones must have in common with
them."""

import os
from collections import defaultdict
from collections.abc import Sequence

import pyarrow as pa
import xxhash
from msgspec.structs import replace

from raytok.datasets.locations import InputFile
from raytok.datasets.output.finished import kept_types
from raytok.datasets.output.folder import OutputFolder
from raytok.datasets.output.manifest import Input, Manifest, Settled
from raytok.datasets.plan.shards import reading
from raytok.datasets.readers.kept import unify
from raytok.errors import DatasetError

SAMPLE_BYTES = 16 * 1024


def pinned_revisions(old: Manifest | None, append: bool) -> dict[str, str]:
    """Returns the revision of each file from the hub that this run carries on with."""
    if not old or (append and old.complete):
        return {}
    return {each.name: each.revision for each in old.inputs[old.settled.inputs :] if each.revision}


def describe(file: InputFile) -> Input:
    return Input(
        file.name, file.size, file.modified_ns,
        sample=_sample(file), revision=file.revision, content=file.content,
    )  # fmt: skip


def _sample(file: InputFile) -> str | None:
    """Hashes both ends of a local file, by which a copy of it is known."""
    if file.is_remote:
        return None
    with reading(file), file.open() as opened:
        starts = 0, max(file.size - SAMPLE_BYTES, 0)
        return xxhash.xxh3_64_hexdigest(b"".join(opened.read_at(SAMPLE_BYTES, at) for at in starts))


def after_earlier_inputs(job: Manifest, folder: OutputFolder, append: bool) -> Manifest:
    """Returns the job with the folder's settled inputs in front of its own."""
    old = folder.old
    if not old or not any(record.has_rows for record in folder.records):
        return job
    given, known = {each.name: each for each in job.inputs}, [each.name for each in old.inputs]
    if not append:
        return replace(job, settled=old.settled) if list(given) == known else job
    settled = old.settled
    earlier = set(known[: settled.inputs])
    is_the_same_again = [name for name in given if name not in earlier] == known[settled.inputs :]
    if old.complete and not is_the_same_again:
        settled, earlier = Settled(len(known), len(old.shards)), set(known)
    # Where an earlier input is given again, it is listed as it is now, so that a change shows.
    before = [given.get(each.name, each) for each in old.inputs[: settled.inputs]]
    new = [each for each in job.inputs if each.name not in earlier]
    _refuse_copies(new, before)
    return replace(job, inputs=before + new, settled=settled)


def first_number(folder: OutputFolder, settled: Settled) -> int:
    """Returns a number whose name sorts after that of every settled part, of any format version."""
    if not settled.shards:
        return 0
    return max(settled.shards, folder.records[settled.shards - 1].id.number + 1)


def _refuse_copies(new: Sequence[Input], earlier: Sequence[Input]) -> None:
    by_size = defaultdict(list)
    for each in earlier:
        by_size[each.size].append(each)
    for file in new:
        for other in by_size[file.size]:
            if file.size and _is_a_copy(file, other):
                raise DatasetError(
                    f"{file.name} looks like a copy of {other.name}, which the folder holds "
                    "already; append only the new files"
                )


def _is_a_copy(file: Input, other: Input) -> bool:
    if file.content and other.content:
        return file.content == other.content
    if file.sample and other.sample:
        return file.sample == other.sample
    has_its_name = os.path.basename(file.name) == os.path.basename(other.name)
    return has_its_name or file.modified_ns == other.modified_ns


def with_earlier_types(kept: pa.Schema, folder: OutputFolder) -> pa.Schema:
    """Returns the types that the kept columns have in the folder, if the new ones fit those."""
    earlier = kept_types(folder.store, folder.records[0], kept.names)
    for old, new in zip(earlier, kept, strict=True):
        if unify(old.type, new.type) != old.type:
            raise DatasetError(
                f'the kept column "{new.name}" is {new.type} in the new input, and {old.type} '
                f"in {folder.store}; write it to another folder"
            )
    return earlier
