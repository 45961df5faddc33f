"""Nanotron's files, as datatrove reads them: ids in a `.ds`, and documents' ends in `.ds.index`."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from raytok.data.rows import Offsets, Rows, offsets_of
from raytok.datasets.writers.writer import FlatWriter, Format, Vocabulary, read_flat

MAX_UINT16_VOCABULARY = 65_536


def _id_type(vocabulary: Vocabulary) -> np.dtype[Any]:
    return np.dtype("<u2" if vocabulary.size <= MAX_UINT16_VOCABULARY else "<u4")


def _writer(paths: list[Path], schema: pa.Schema, vocabulary: Vocabulary) -> FlatWriter:
    kind = _id_type(vocabulary)

    def write_index(lengths: Offsets) -> None:
        offsets = offsets_of(lengths)
        paths[1].write_bytes(offsets[1:].astype("<u8").tobytes())
        heading, count = f"{vocabulary.tokenizer_name}|{kind.itemsize}", offsets[-1]
        paths[2].write_text(f"{heading}\n{count}\n{count:,} tokens")  # the last is for people

    return FlatWriter(paths[0], kind, write_index)


def _read(
    files: Sequence[pa.NativeFile], names: Sequence[str], vocabulary: Vocabulary
) -> Iterator[list[Rows]]:
    offsets = np.append(0, np.frombuffer(files[1].read(), "<i8"))
    return read_flat(files[0], offsets, _id_type(vocabulary))


NANOTRON = Format(_writer, _read)
