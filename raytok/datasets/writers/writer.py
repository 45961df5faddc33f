"""What every output format has in common."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Protocol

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


def write_flat(file: BinaryIO, rows: Rows, kind: np.dtype[Any]) -> None:
    for start in range(0, len(rows.ids), BATCH_IDS):
        file.write(rows.ids[start : start + BATCH_IDS].astype(kind, copy=False).data)


def read_flat(file: pa.NativeFile, offsets: Offsets, kind: np.dtype[Any]) -> Iterator[list[Rows]]:
    for start, stop in runs_within(offsets, BATCH_IDS, 1):
        bounds = offsets[start : stop + 1] - offsets[start]
        ids = np.frombuffer(file.read_buffer(int(bounds[-1]) * kind.itemsize), kind)
        yield [Rows(ids.astype(np.int32, copy=False), bounds)]
