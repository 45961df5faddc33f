"""Megatron's indexed dataset: ids in a `.bin` file, and where each document is in an `.idx`."""

import struct
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raytok.data.rows import Rows, offsets_of
from raytok.errors import DatasetError
from raytok.tokens import MAX_ID

MAX_UINT16_VOCABULARY = 65_500
"""Megatron's own threshold."""

_HEADER = struct.Struct("<9sQBQQ")  # magic, version, type of the ids, sequences, documents + 1
_WRITE_IDS = 1 << 22
_MAGIC = b"MMIDIDX\x00\x00"
_TYPE_CODES: dict[np.dtype[Any], int] = {np.dtype("<u2"): 8, np.dtype("<i4"): 4}


def id_type(id_limit: int) -> np.dtype[Any]:
    return np.dtype("<u2" if id_limit < MAX_UINT16_VOCABULARY else "<i4")


class MegatronWriter:
    """Each document is one sequence. A null row is left out."""

    def __init__(self, stem: Path, id_limit: int) -> None:
        self.paths = [stem.with_suffix(".bin"), stem.with_suffix(".idx")]
        self._type = id_type(id_limit)
        self._ids = self.paths[0].open("wb")
        self._lengths = [np.zeros(0, np.int64)]

    def write(self, rows: Rows, nulls: NDArray[np.bool_], kept: list[pa.Array]) -> None:
        for start in range(0, len(rows.ids), _WRITE_IDS):
            ids = rows.ids[start : start + _WRITE_IDS]
            self._ids.write(ids.astype(self._type, copy=False).data)
        self._lengths.append(np.diff(rows.offsets)[~nulls])

    def close(self) -> None:
        self._ids.close()
        write_index(self.paths[1], np.concatenate(self._lengths), self._type)


def write_index(path: Path, lengths: NDArray[np.integer], kind: np.dtype[Any]) -> None:
    if lengths.max(initial=0) > MAX_ID:
        raise DatasetError(f"a document has {lengths.max()} ids; Megatron allows {MAX_ID}")
    with path.open("wb") as file:
        file.write(_HEADER.pack(_MAGIC, 1, _TYPE_CODES[kind], len(lengths), len(lengths) + 1))
        file.write(lengths.astype("<i4").data)
        file.write((offsets_of(lengths)[:-1] * kind.itemsize).astype("<i8").data)
        file.write(np.arange(len(lengths) + 1, dtype="<i8").data)


def read_lengths(path: Path) -> NDArray[np.int32]:
    with path.open("rb") as file:
        *_, sequences, _ = _HEADER.unpack(file.read(_HEADER.size))
        return np.fromfile(file, "<i4", sequences)
