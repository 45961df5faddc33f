"""What every output format has in common."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from raytok.data.rows import Nulls, Offsets, Rows, runs_within

BATCH_IDS = 1 << 21


class Vocabulary(NamedTuple):
    tokenizer_name: str
    size: int


class Writer(Protocol):
    def write(self, columns: list[Rows], nulls: Nulls, kept: list[pa.Array]) -> None:
        """The schema's last fields, and those before them. A row that is null has no ids."""

    def close(self) -> None: ...


class Format(NamedTuple):
    writer: Callable[[list[Path], pa.Schema, Vocabulary], Writer]
    read: Callable[[Sequence[pa.NativeFile], Sequence[str], Vocabulary], Iterator[list[Rows]]]
    """Some columns of ids from a part's files, in batches, and without the null rows."""


class FlatWriter:
    """Puts the ids in the first file, one document after another. A null row is left out."""

    def __init__(self, path: Path, kind: np.dtype[Any], index: Callable[[Offsets], None]) -> None:
        """`index` writes the other files, from the documents' lengths."""
        self._file, self._type, self._index = path.open("wb"), kind, index
        self._lengths = [np.zeros(0, np.int64)]

    def write(self, columns: list[Rows], nulls: Nulls, kept: list[pa.Array]) -> None:
        for start in range(0, len(ids := columns[0].ids), BATCH_IDS):
            self._file.write(ids[start : start + BATCH_IDS].astype(self._type, copy=False).data)
        self._lengths.append(np.diff(columns[0].offsets)[~nulls])

    def close(self) -> None:
        self._file.close()
        self._index(np.concatenate(self._lengths))


def read_flat(file: pa.NativeFile, offsets: Offsets, kind: np.dtype[Any]) -> Iterator[list[Rows]]:
    for start, stop in runs_within(offsets, BATCH_IDS, 1):
        bounds = offsets[start : stop + 1] - offsets[start]
        ids = np.frombuffer(file.read_buffer(int(bounds[-1]) * kind.itemsize), kind)
        yield [Rows(ids.astype(np.int32, copy=False), bounds)]
