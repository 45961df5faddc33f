"""Writes Parquet, with the pages of ids made here.

This bounds memory. PyArrow would make and then compress two levels for each id, and hold five
copies of a giant row: a job on one document of 113 MB peaks at 918 MB with it, and at 445 MB here.
It also saves an eighth of a job's CPU time. Here a row's levels are two runs. PyArrow still writes
the kept columns and the footer, with empty lists for the ids. The footer is then pointed at the
real pages.
"""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raytok.data.rows import Nulls, Offsets, Rows, runs_within
from raytok.datasets.writers import thrift
from raytok.datasets.writers.thrift import I32, I64, STRUCT
from raytok.datasets.writers.writer import Vocabulary, Writer

PAGE_IDS = 1 << 18
ZSTD_LEVEL = 1

_NULL, _EMPTY, _PRESENT = 0, 1, 3  # definition levels
_PLAIN, _RLE = 0, 3


class _Chunk(NamedTuple):
    values: int
    plain_bytes: int
    stored_bytes: int
    start: int


class ParquetWriter(Writer):
    def __init__(self, paths: list[Path], schema: pa.Schema, _: Vocabulary) -> None:
        self._path, self._file = paths[0], pa.OSFile(os.fsencode(paths[0]), "wb")
        self._codec = pa.Codec("zstd", ZSTD_LEVEL)
        self._others = pq.ParquetWriter(
            self._file, schema, compression="zstd", compression_level=ZSTD_LEVEL,
            use_dictionary=False, write_page_index=False,
            write_statistics=[field.name for field in schema if not pa.types.is_nested(field.type)],
        )  # fmt: skip
        self._groups: list[list[_Chunk]] = []

    def write(self, columns: list[Rows], nulls: Nulls, kept: list[pa.Array]) -> None:
        count = len(nulls)
        if count:
            arrays = kept + [Rows.empty(count).to_arrow()] * len(columns)
            self._others.write_batch(pa.record_batch(arrays, schema=self._others.schema), count)
            self._groups.append([self._write_chunk(rows, nulls) for rows in columns])

    def _write_chunk(self, rows: Rows, nulls: Nulls) -> _Chunk:
        start, values, plain_bytes = self._file.tell(), 0, 0
        for count, page in _pages(rows, nulls):
            stored = self._codec.compress(page)
            data = {1: (I32, count), 2: (I32, _PLAIN), 3: (I32, _RLE), 4: (I32, _RLE)}
            sizes = {2: (I32, len(page)), 3: (I32, len(stored))}
            header = thrift.encode({1: (I32, 0), **sizes, 5: (STRUCT, data)})  # a `PageHeader`
            self._file.write(header)
            self._file.write(stored)
            values, plain_bytes = values + count, plain_bytes + len(header) + len(page)
        return _Chunk(values, plain_bytes, self._file.tell() - start, start)

    def close(self) -> None:
        with self._file:
            self._others.close()
        with self._path.open("r+b") as file:
            file.seek(-8, os.SEEK_END)
            start = file.seek(-8 - int.from_bytes(file.read(4), "little"), os.SEEK_END)
            footer = thrift.decode(iter(file.read()))
            _, (_, groups) = footer[4]
            for group, chunks in zip(groups, self._groups, strict=False):  # a write may have failed
                _point_at(chunks, group)
            file.seek(start)
            size = file.write(thrift.encode(footer))
            file.write(size.to_bytes(4, "little") + b"PAR1")
            file.truncate()


def _point_at(chunks: list[_Chunk], group: thrift.Struct) -> None:
    """The numbers are those of the fields of `RowGroup`, `ColumnChunk` and `ColumnMetaData`."""
    _, (_, columns) = group[1]
    for column, chunk in zip(columns[-len(chunks) :], chunks, strict=True):
        kind_of_column = {number: column[3][1][number] for number in (1, 2, 3, 4)}
        place = {number: (I64, n) for number, n in zip((5, 6, 7, 9), chunk, strict=True)}
        column[3] = STRUCT, kind_of_column | place
    described = [column[3][1] for column in columns]
    group[2], group[6] = ((I64, sum(each[n][1] for each in described)) for n in (6, 7))
    group[5] = described[0][9]


def _pages(rows: Rows, nulls: Nulls) -> Iterator[tuple[int, Any]]:
    """Gives each page with its count of levels. Only a row longer than a page spans two."""
    for first, stop in runs_within(rows.offsets, PAGE_IDS, 1):
        some = rows.slice(first, stop)
        for start in range(0, max(len(some.ids), 1), PAGE_IDS):
            ids = some.ids[start : start + PAGE_IDS]
            lengths = np.diff(some.offsets) if len(some) > 1 else np.array([len(ids)])
            counts, ones = np.maximum(lengths, 1), np.ones(len(some), np.int64)
            repeats = _runs(np.c_[ones, counts - 1].ravel(), np.tile([start > 0, 1], len(some)))
            kinds = np.where(lengths, _PRESENT, np.where(nulls[first:stop], _NULL, _EMPTY))
            changes = np.flatnonzero(np.diff(kinds, prepend=-1))
            defined = _runs(np.add.reduceat(counts, changes), kinds[changes])
            yield int(counts.sum()), np.concatenate([repeats, defined, ids.view(np.uint8)])


def _runs(counts: Offsets, levels: Offsets) -> Any:
    """Writes their size, and for each run a varint of twice its count and a byte for its level."""
    heads = 2 * counts[:, None] >> np.array([0, 7, 14])
    table = np.c_[heads & 127 | (heads > 127) * 128, levels].astype(np.uint8)
    runs = table[np.c_[heads, counts] > 0]
    return np.concatenate([np.array([len(runs)], "<u4").view(np.uint8), runs])
