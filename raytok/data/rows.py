"""The ids of a batch, as one int32 array and its offsets."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from raytok.errors import InputError
from raytok.forks import lazy
from raytok.tokens import Ids, as_ids

Offsets = NDArray[np.int64]
Nulls = NDArray[np.bool_]
Side = Literal["left", "right"]

_LIST_TYPE = pa.large_list(pa.int32())
_LONG_ROW_IDS = 512  # for longer rows, a Python loop over NumPy is quicker than Arrow


def share(array: Ids | Offsets) -> pa.Array:
    """As an Arrow array. Unlike `pa.array`, this never stops to import pandas."""
    kind = pa.int32() if array.itemsize == 4 else pa.int64()
    return pa.Array.from_buffers(kind, len(array), [None, pa.py_buffer(array)])


def validity(nulls: Nulls | None) -> pa.Buffer | None:
    return None if nulls is None else pa.py_buffer(np.packbits(~nulls, bitorder="little"))


def offsets_of(lengths: Any) -> Offsets:
    """Where each of some consecutive runs starts, and where the last one ends."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    offsets[1:] = lengths
    offsets.cumsum(out=offsets)
    return offsets


def runs_within(offsets: Offsets, max_size: int, row_size: int = 0) -> Iterator[tuple[int, int]]:
    """Divide some rows into runs `(start, stop)` of at most `max_size`, or of one row."""
    totals, start = offsets + row_size * np.arange(len(offsets)), 0
    while start < len(offsets) - 1:
        stop = int(np.searchsorted(totals, totals[start] + max_size, "right")) - 1
        yield start, (start := max(stop, start + 1))


@dataclass(frozen=True, eq=False)
class Rows:
    """The ids of a batch. Row `i` is `ids[offsets[i]:offsets[i + 1]]`, and `offsets[0]` is 0."""

    ids: Ids
    offsets: Offsets

    @classmethod
    def from_lists(cls, rows: Sequence[Sequence[int]]) -> Rows:
        offsets = offsets_of([len(row) for row in rows])
        return cls(np.fromiter(chain.from_iterable(rows), np.int32, offsets[-1]), offsets)

    @classmethod
    def concatenate(cls, batches: Iterable[Rows]) -> Rows:
        """Grows one array in place, so batches that are made on demand are never all held."""
        ids, lengths = np.empty(0, np.int32), [np.empty(0, np.int64)]
        for batch in batches:
            start = len(ids)
            ids.resize(start + len(batch.ids), refcheck=False)
            ids[start:] = batch.ids
            lengths.append(np.diff(batch.offsets))
        return cls(ids, offsets_of(np.concatenate(lengths)))

    @classmethod
    def joined(cls, batches: Sequence[Rows]) -> Rows:
        """`concatenate`, with one copy, for batches that are all held already."""
        lengths = np.concatenate([np.diff(batch.offsets) for batch in batches])
        return cls(np.concatenate([batch.ids for batch in batches]), offsets_of(lengths))

    @classmethod
    def empty(cls, count: int) -> Rows:
        return cls(np.empty(0, np.int32), np.zeros(count + 1, np.int64))

    @classmethod
    def one(cls, ids: Ids) -> Rows:
        return cls(ids, np.array([0, len(ids)]))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __iter__(self) -> Iterator[Ids]:
        return (self.ids[start:stop] for start, stop in pairwise(self.offsets.tolist()))

    def row(self, index: int) -> Ids:
        return self.ids[self.offsets[index] : self.offsets[index + 1]]

    def count(self, token_id: int) -> Offsets:
        """In each row."""
        return np.diff(np.searchsorted(np.flatnonzero(self.ids == token_id), self.offsets))

    def slice(self, start: int, stop: int) -> Rows:
        offsets = self.offsets[start : stop + 1]
        return Rows(self.ids[offsets[0] : offsets[-1]], offsets - offsets[0])

    def take(self, rows: Any) -> Rows:
        return self._from_binary(self._binary.take(share(np.array(rows, np.int64))))

    def replace(self, rows: Sequence[int], replacements: Rows) -> Rows:
        """This batch with some ascending rows exchanged for `replacements`, one for one."""
        pieces, done = [], 0
        for row, ids in zip(rows, replacements, strict=True):
            pieces += [self.ids[done : self.offsets[row]], ids]
            done = self.offsets[row + 1]
        lengths = np.diff(self.offsets)
        lengths[list(rows)] = np.diff(replacements.offsets)
        return Rows(np.concatenate([*pieces, self.ids[done:]]), offsets_of(lengths))

    def join(self, counts: Any) -> Rows:
        """Join the first `counts[0]` rows into one, the next `counts[1]` into one, and so on."""
        return Rows(self.ids, self.offsets[offsets_of(counts)])

    def frame(self, before: tuple[int, ...], after: tuple[int, ...]) -> Rows:
        """Put ids before and after every row."""
        if not before and not after:
            return self
        if len(self) <= 1 + len(self.ids) // _LONG_ROW_IDS:
            first, last = np.array(before, np.int32), np.array(after, np.int32)
            ids = np.concatenate([self.ids[:0], *(p for row in self for p in (first, row, last))])
            return Rows(ids, self.offsets + len(before + after) * np.arange(len(self) + 1))
        head, tail, nothing = Rows.from_lists([before, after, ()])._binary
        framed = pc.binary_join_element_wise(head, self._binary, tail, nothing)
        return self._from_binary(framed)

    def truncate(self, length: int, side: Side) -> Rows:
        """Drop ids from one side of each row that is longer than `length`."""
        starts, stops = self.offsets[:-1], self.offsets[1:]
        if (stops - starts <= length).all():
            return self
        left = side == "left"
        cuts = np.maximum(starts, stops - length) if left else np.minimum(stops, starts + length)
        return self.between(cuts, stops) if left else self.between(starts, cuts)

    def between(self, starts: Offsets, stops: Offsets) -> Rows:
        """A stretch of each row, by its positions in `ids`."""
        if (stops - starts).sum() == len(self.ids):
            return self
        if len(self) == 1:  # a prompt, which is not worth a call to Arrow
            return Rows.one(self.ids[starts[0] : stops[0]].copy())
        bounds = np.r_[0, np.column_stack([starts, stops]).ravel()]
        return Rows(self.ids, bounds).take(np.arange(1, len(bounds) - 1, 2))

    def to_arrow(self, nulls: Nulls | None = None) -> pa.LargeListArray:
        buffers = [validity(nulls), pa.py_buffer(self.offsets)]
        return pa.Array.from_buffers(_LIST_TYPE, len(self), buffers, children=[share(self.ids)])

    # Seen as binary strings, rows are moved by Arrow with one memcpy each.

    @lazy
    def _binary(self) -> pa.LargeBinaryArray:
        buffers = [None, pa.py_buffer(self.offsets * 4), pa.py_buffer(self.ids)]
        return pa.Array.from_buffers(pa.large_binary(), len(self), buffers)

    @staticmethod
    def _from_binary(rows: pa.LargeBinaryArray) -> Rows:
        if not len(rows):
            return Rows.empty(0)
        _, byte_offsets, data = rows.buffers()
        offsets = np.frombuffer(byte_offsets, np.int64, len(rows) + 1) // 4
        return Rows(np.frombuffer(data, np.int32, offsets[-1]), offsets)


def as_rows(rows: Any) -> tuple[Rows, Nulls | None]:
    """A caller's batch of ids, and which of its rows are null. Those are left empty."""
    if isinstance(rows, pa.Array | pa.ChunkedArray):
        if not hasattr(rows.type, "value_field") or not (
            pa.types.is_integer(rows.type.value_type) or pa.types.is_null(rows.type.value_type)
        ):
            raise InputError(f"expected lists of token ids, got Arrow values of type {rows.type}")
        nulls = np.asarray(rows.is_null()) if rows.null_count else None
        with contextlib.suppress(InputError):  # else go on, to find the row
            ids = np.ascontiguousarray(as_ids(pc.list_flatten(rows)))
            return Rows(ids, offsets_of(np.asarray(pc.list_value_length(rows).fill_null(0)))), nulls
        rows = rows.to_pylist()
    if isinstance(rows, str | bytes | Mapping | pa.Table) or not isinstance(rows, Iterable):
        raise InputError(f"expected lists of token ids, got {type(rows).__name__}")
    given, arrays = list(rows), [np.empty(0, np.int32)]
    for index, ids in enumerate(given):
        try:
            arrays.append(as_ids(() if ids is None else ids))
        except InputError as error:
            raise InputError(f"item {index}: {error}") from None
    nulls = np.array([ids is None for ids in given], bool)
    offsets = offsets_of(list(map(len, arrays[1:])))
    return Rows(np.concatenate(arrays), offsets), nulls if nulls.any() else None
