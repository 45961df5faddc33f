"""Joins the Megatron shards of some folders into one `.bin` and `.idx` pair."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from raytok.datasets.formats import OUTPUT_FORMATS
from raytok.datasets.locations import Location
from raytok.datasets.output.finished import Finished, Part
from raytok.datasets.output.store import Disk, replacing
from raytok.datasets.writers import megatron
from raytok.errors import DatasetError
from raytok.options import option
from raytok.settings import MIB


def merge(
    folders: Location | Sequence[Location], prefix: Location, overwrite: bool = False
) -> tuple[int, int]:
    """Returns the documents and the tokens. Every shard is checked against its checksum."""
    if "://" in os.fspath(prefix):
        raise DatasetError("merge writes to a disk; give a path as the prefix")
    prefix = Path(prefix).expanduser()
    sources = Finished.all_at(folders)
    for source in sources:
        if source.format != "megatron":
            raise DatasetError(
                f"{source.store} holds {source.format} files; only Megatron's need merging"
            )
    parts = [part for source in sources for part in source.parts]
    files = [(part.store, file.name) for part in parts for file in part.record.files]
    targets = [Path(f"{prefix}{end}") for end in OUTPUT_FORMATS["megatron"].extensions]
    shards = {Path(store.path, name).resolve() for store, name in files}
    for target in targets:
        if target.resolve() in shards:
            raise DatasetError(f"{target} is one of the shards; choose another prefix")
        if target.exists() and not overwrite:
            raise DatasetError(f"{target} exists; pass {option('overwrite', True)} to replace it")
    for part in parts:
        part.check()

    found = (_lengths(part, each.manifest.is_packed) for each in sources for part in each.parts)
    lengths = np.concatenate([np.zeros(0, np.int32), *found])
    with Disk(str(prefix.parent)).writing():
        prefix.parent.mkdir(parents=True, exist_ok=True)
        with replacing(targets[1]) as index, replacing(targets[0]) as ids, ids.open("wb") as joined:
            for store, name in files[::2]:
                with store.open(name) as shard:
                    shutil.copyfileobj(shard, joined, 4 * MIB)
            megatron.write_index(index, lengths, megatron.id_type(sources[0].vocabulary.size))
    return len(lengths), int(lengths.sum(dtype=np.int64))


def _lengths(part: Part, is_packed: bool) -> NDArray[np.int32]:
    if not part.record.files:  # its documents are all empty
        return np.zeros(0 if is_packed else part.record.documents, np.int32)
    return megatron.read_lengths(part.store.open(part.record.files[1].name))
