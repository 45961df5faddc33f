"""Joins a folder's Megatron shards into one `.bin` and `.idx` pair."""

import shutil
from pathlib import Path

import numpy as np

from raytok.datasets.output.manifest import (
    MANIFEST,
    describe_file,
    read_manifest,
    replacing,
    writing,
)
from raytok.datasets.writers import megatron
from raytok.errors import DatasetError
from raytok.settings import MIB


def merge(folder: Path, prefix: Path, overwrite: bool = False) -> tuple[int, int]:
    """Returns the documents and the tokens. Every shard is checked against its checksum."""
    manifest = read_manifest(folder)
    if manifest is None:
        raise DatasetError(f"{folder} has no {MANIFEST}; merge what raytok encode wrote")
    if (kind := manifest["options"]["format"]) != "megatron":
        raise DatasetError(f"{folder} holds {kind} files; only --format megatron needs merging")
    if not manifest["complete"]:
        raise DatasetError(f"{folder} is unfinished; run the same raytok encode command again")

    files = [file for shard in manifest["shards"] for file in shard["files"]]
    parts = [(folder / file["name"]).resolve() for file in files]
    targets = [prefix.with_name(prefix.name + suffix) for suffix in (".bin", ".idx")]
    for target in targets:
        if target.resolve() in parts:
            raise DatasetError(f"{target} is one of the shards; choose another prefix")
        if target.exists() and not overwrite:
            raise DatasetError(f"{target} exists; pass --overwrite to replace it")
    for part, file in zip(parts, files, strict=True):
        if not part.is_file() or describe_file(part) != file | {"name": part.name}:
            raise DatasetError(
                f"{part} is missing or damaged; delete it and run the same raytok encode again"
            )

    lengths = np.concatenate([np.zeros(0, np.int32), *map(megatron.read_lengths, parts[1::2])])
    with writing(prefix.parent):
        prefix.parent.mkdir(parents=True, exist_ok=True)
        with replacing(targets[1]) as index, replacing(targets[0]) as ids, ids.open("wb") as joined:
            for part in parts[::2]:
                with part.open("rb") as source:
                    shutil.copyfileobj(source, joined, 4 * MIB)
            id_type = megatron.id_type(manifest["tokenizer"]["vocabulary_size"])
            megatron.write_index(index, lengths, id_type)
    return len(lengths), int(lengths.sum(dtype=np.int64))
