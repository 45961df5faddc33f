"""Megatron's indexed dataset: ids in a `.bin` file, and where each document is in an `.idx`."""

import struct
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raytok.data.rows import Rows, offsets_of
from raytok.datasets.writers.writer import FlatWriter, Format, Vocabulary, read_flat
from raytok.errors import DatasetError
from raytok.tokens import MAX_ID

MAX_UINT16_VOCABULARY = 65_500
"""Megatron's own threshold."""

_HEADER = struct.Struct("<9sQBQQ")  # magic, version, type of the ids, sequences, documents + 1
_MAGIC = b"MMIDIDX\x00\x00"
_TYPE_CODES: dict[np.dtype[Any], int] = {np.dtype("<u2"): 8, np.dtype("<i4"): 4}


def id_type(id_limit: int) -> np.dtype[Any]:
    return np.dtype("<u2" if id_limit < MAX_UINT16_VOCABULARY else "<i4")


def _writer(paths: list[Path], schema: pa.Schema, vocabulary: Vocabulary) -> FlatWriter:
    """Each document is one sequence."""
    kind = id_type(vocabulary.size)
    return FlatWriter(paths[0], kind, partial(write_index, paths[1], kind=kind))


def write_index(path: Path, lengths: NDArray[np.integer], kind: np.dtype[Any]) -> None:
    if lengths.max(initial=0) > MAX_ID:
        raise DatasetError(f"a document has {lengths.max()} ids; Megatron allows {MAX_ID}")
    with path.open("wb") as file:
        file.write(_HEADER.pack(_MAGIC, 1, _TYPE_CODES[kind], len(lengths), len(lengths) + 1))
        file.write(lengths.astype("<i4").data)
        file.write((offsets_of(lengths)[:-1] * kind.itemsize).astype("<i8").data)
        file.write(np.arange(len(lengths) + 1, dtype="<i8").data)


def read_lengths(index: pa.NativeFile) -> NDArray[np.int32]:
    *_, sequences, _ = _HEADER.unpack(index.read(_HEADER.size))
    return np.frombuffer(index.read(4 * sequences), "<i4")


def _read(
    files: Sequence[pa.NativeFile], names: Sequence[str], vocabulary: Vocabulary
) -> Iterator[list[Rows]]:
    return read_flat(files[0], offsets_of(read_lengths(files[1])), id_type(vocabulary.size))


MEGATRON = Format(_writer, _read)
