"""Nanotron's files, as datatrove reads them: ids in a `.ds`, and documents' ends in `.ds.index`."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from raytok.data.rows import Nulls, Rows, offsets_of
from raytok.datasets.writers.writer import Format, Vocabulary, read_flat, write_flat

MAX_UINT16_VOCABULARY = 65_536


def _id_type(vocabulary: Vocabulary) -> np.dtype[Any]:
    return np.dtype("<u2" if vocabulary.size <= MAX_UINT16_VOCABULARY else "<u4")


class NanotronWriter:
    """A null row is left out."""

    def __init__(self, paths: list[Path], schema: pa.Schema, vocabulary: Vocabulary) -> None:
        self._paths = paths
        self._name, self._type = vocabulary.tokenizer_name, _id_type(vocabulary)
        self._ids = self._paths[0].open("wb")
        self._lengths = [np.zeros(0, np.int64)]

    def write(self, columns: list[Rows], nulls: Nulls, kept: list[pa.Array]) -> None:
        write_flat(self._ids, columns[0], self._type)
        self._lengths.append(np.diff(columns[0].offsets)[~nulls])

    def close(self) -> None:
        self._ids.close()
        offsets = offsets_of(np.concatenate(self._lengths))
        self._paths[1].write_bytes(offsets[1:].astype("<u8").tobytes())
        # The last line is the count again, for people.
        lines = f"{self._name}|{self._type.itemsize}", f"{offsets[-1]}", f"{offsets[-1]:,} tokens"
        self._paths[2].write_text("\n".join(lines))


def _read(
    files: Sequence[pa.NativeFile], names: Sequence[str], vocabulary: Vocabulary
) -> Iterator[list[Rows]]:
    offsets = np.append(0, np.frombuffer(files[1].read(), "<i8"))
    return read_flat(files[0], offsets, _id_type(vocabulary))


NANOTRON = Format(NanotronWriter, _read)
