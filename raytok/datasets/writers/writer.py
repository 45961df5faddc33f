"""What every output format has in common."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import xxhash

from raytok.data.rows import Nulls, Offsets, Rows, runs_within
from raytok.datasets.records import File

BATCH_IDS = 1 << 21


class Vocabulary(NamedTuple):
    tokenizer_name: str
    size: int


class Writer(Protocol):
    def write(self, columns: list[Rows], nulls: Nulls, kept: list[pa.Array]) -> None:
        """Writes the schema's last fields, and the kept ones before. A null row has no ids."""

    def close(self) -> None: ...

    def describe(self, paths: list[Path]) -> list[File]:
        """Describes its files for the manifest, once it is closed."""
        return list(map(File.at, paths))


class Format(NamedTuple):
    writer: Callable[[list[Path], pa.Schema, Vocabulary], Writer]
    read: Callable[[Sequence[pa.NativeFile], Sequence[str], Vocabulary], Iterator[list[Rows]]]
    """Reads some columns of ids from a part's files, in batches, and without the null rows."""


class FlatWriter(Writer):
    """Puts the ids in the first file, one document after another. A null row is left out."""

    def __init__(self, path: Path, kind: np.dtype[Any], index: Callable[[Offsets], None]) -> None:
        """`index` writes the other files, from the documents' lengths."""
        self._file, self._type, self._index = path.open("wb"), kind, index
        self._lengths = [np.zeros(0, np.int64)]
        self._checksum = xxhash.xxh3_128()

    def write(self, columns: list[Rows], nulls: Nulls, kept: list[pa.Array]) -> None:
        ids = columns[0].ids
        for start in range(0, len(ids), BATCH_IDS):
            block = ids[start : start + BATCH_IDS].astype(self._type, copy=False).data
            self._file.write(block)
            self._checksum.update(block)
        self._lengths.append(np.diff(columns[0].offsets)[~nulls])

    def close(self) -> None:
        self._file.close()
        self._index(np.concatenate(self._lengths))

    def describe(self, paths: list[Path]) -> list[File]:
        return [File.at(paths[0], self._checksum.hexdigest()), *super().describe(paths[1:])]


def read_flat(file: pa.NativeFile, offsets: Offsets, kind: np.dtype[Any]) -> Iterator[list[Rows]]:
    for start, stop in runs_within(offsets, BATCH_IDS, 1):
        bounds = offsets[start : stop + 1] - offsets[start]
        ids = np.frombuffer(file.read_buffer(int(bounds[-1]) * kind.itemsize), kind)
        yield [Rows(ids.astype(np.int32, copy=False), bounds)]
