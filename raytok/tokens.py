"""Token ids: one document's (`TokenIds`) and a batch's (`Rows`), never one Python object each."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any, Literal, overload

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from raytok.errors import InputError

Ids = NDArray[np.int32]
Offsets = NDArray[np.int64]
Side = Literal["left", "right"]

MAX_ID = np.iinfo(np.int32).max
_FIRST_SEARCH_WINDOW = 1024
_LONG_ROW_IDS = 512  # for longer rows, a Python loop over NumPy is quicker than Arrow


class TokenIds(Sequence[int]):
    """A read-only sequence of token ids over one int32 buffer.

    `np.asarray(ids)`, `pa.array(ids)`, DLPack and slices share the buffer.

    >>> ids = TokenIds([15496, 11, 995])
    >>> ids[1:], ids == [15496, 11, 995]
    (TokenIds([11, 995]), True)
    """

    __slots__ = ("_ids",)

    def __init__(self, ids: Any = ()) -> None:
        self._ids = as_ids(ids).view()
        self._ids.setflags(write=False)

    def tolist(self) -> list[int]:
        """The ids as Python integers."""
        return self._ids.tolist()  # type: ignore[no-any-return]

    def rfind(self, *patterns: int | Sequence[int]) -> int:
        """Where the last of these tokens or token sequences starts, or -1.

        >>> TokenIds([5, 1, 2, 9, 1, 3]).rfind([1, 2], 5)
        1
        """
        needles = [as_ids(np.ravel(pattern)) for pattern in patterns]
        if not all(map(len, needles)):
            raise InputError("cannot search for an empty sequence of tokens")
        stop, window = len(self), _FIRST_SEARCH_WINDOW
        while stop > 0:  # what is looked for is usually near the end
            start = max(stop - window, 0)
            found = [_last_match(self._ids[start : stop + len(n) - 1], n) for n in needles]
            if max(found, default=-1) >= 0:
                return start + max(found)
            stop, window = start, window * 4
        return -1

    def __len__(self) -> int:
        return len(self._ids)

    @overload
    def __getitem__(self, index: int) -> int: ...
    @overload
    def __getitem__(self, index: slice) -> TokenIds: ...
    def __getitem__(self, index: int | slice) -> int | TokenIds:
        return TokenIds(self._ids[index]) if isinstance(index, slice) else int(self._ids[index])

    def __iter__(self) -> Iterator[int]:
        return iter(self.tolist())

    def __contains__(self, token: object) -> bool:
        return isinstance(token, int | np.integer) and bool((self._ids == token).any())

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Sequence | np.ndarray):
            return NotImplemented
        return len(self) == len(other) and np.array_equal(self._ids, other)

    def __repr__(self) -> str:
        ids = np.array2string(self._ids, 1 << 16, separator=", ", formatter={"int": str})
        return f"{type(self).__name__}({ids})"

    def __reduce__(self) -> tuple[type[TokenIds], tuple[Ids]]:
        # NumPy pickles out of band, so Ray's readers map the ids instead of copying them.
        return type(self), (self._ids,)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self._ids, dtype=dtype, copy=copy)

    def __arrow_array__(self, type: pa.DataType | None = None) -> pa.Array:
        return pa.array(self._ids, type=type)

    def __dlpack__(self, **request: Any) -> Any:
        # NumPy refuses consumers older than DLPack 1.0, which cannot be told "read-only".
        exporter = self._ids if request.get("max_version") else pa.array(self._ids)
        return exporter.__dlpack__(**request)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._ids.__dlpack_device__()


def share(array: Ids | Offsets) -> pa.Array:
    """As an Arrow array. Unlike `pa.array`, this never stops to import pandas."""
    kind = pa.from_numpy_dtype(array.dtype)
    return pa.Array.from_buffers(kind, len(array), [None, pa.py_buffer(array)])


def _last_match(ids: Ids, needle: Ids) -> int:
    starts = np.flatnonzero(ids[: max(len(ids) - len(needle) + 1, 0)] == needle[0])
    for index in range(1, len(needle)):
        starts = starts[ids[starts + index] == needle[index]]
    return int(starts[-1]) if len(starts) else -1


def as_ids(ids: Any) -> Ids:
    """Any flat run of integers as int32, without a copy where it is that already."""
    if isinstance(ids, pa.ListScalar):
        ids = ids.values
    try:
        array = np.asarray(ids)
    except ValueError:  # ragged
        array = np.empty(1, object)
    if array.ndim == 1 and array.dtype == np.int32:
        return array
    if array.ndim == 0:
        raise InputError(f"expected a sequence of token ids, got {type(ids).__name__}")
    integers = array.ndim == 1 and array.dtype.kind in "iu"
    if array.size and not (integers and array.min() >= 0 and array.max() <= MAX_ID):
        for position, item in enumerate(ids.to_pylist() if hasattr(ids, "to_pylist") else ids):
            if not (np.issubdtype(type(item), np.integer) and 0 <= item <= MAX_ID):
                raise InputError(f"position {position} holds {item!r:.40}, not a token id")
    return array.astype(np.int32).reshape(-1)


def offsets_of(lengths: Any) -> Offsets:
    """Where each of some consecutive runs starts, and where the last one ends."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    offsets[1:] = lengths
    offsets.cumsum(out=offsets)
    return offsets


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
    def concatenate(cls, batches: Sequence[Rows]) -> Rows:
        if len(batches) < 2:
            return batches[0] if batches else cls.empty(0)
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

    def slice(self, start: int, stop: int) -> Rows:
        offsets = self.offsets[start : stop + 1]
        return Rows(self.ids[offsets[0] : offsets[-1]], offsets - offsets[0])

    def take(self, rows: Any) -> Rows:
        return self._from_binary(self._to_binary().take(share(np.array(rows, np.int64))))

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
        head, tail, nothing = (
            pa.scalar(np.array(ids, np.int32).tobytes(), pa.large_binary())
            for ids in (before, after, ())
        )
        framed = pc.binary_join_element_wise(head, self._to_binary(), tail, nothing)
        return self._from_binary(framed)

    def truncate(self, length: int, side: Side) -> Rows:
        """Drop ids from one side of each row that is longer than `length`."""
        starts, stops = self.offsets[:-1], self.offsets[1:]
        if (stops - starts <= length).all():
            return self
        left = side == "left"
        cuts = np.maximum(starts, stops - length) if left else np.minimum(stops, starts + length)
        halves = Rows(self.ids, np.append(np.column_stack([starts, cuts]), stops[-1]))
        return halves.take(np.arange(int(left), len(halves), 2))

    def to_arrow(self, nulls: NDArray[np.bool_] | None = None) -> pa.LargeListArray:
        mask = pa.array(nulls) if nulls is not None and nulls.any() else None
        return pa.LargeListArray.from_arrays(share(self.offsets), share(self.ids), mask=mask)

    # Seen as binary strings, rows are moved by Arrow with one memcpy each.

    def _to_binary(self) -> pa.LargeBinaryArray:
        buffers = [None, pa.py_buffer(self.offsets * 4), pa.py_buffer(self.ids)]
        return pa.Array.from_buffers(pa.large_binary(), len(self), buffers)

    @staticmethod
    def _from_binary(rows: pa.LargeBinaryArray) -> Rows:
        if not len(rows):
            return Rows.empty(0)
        _, byte_offsets, data = rows.buffers()
        offsets = np.frombuffer(byte_offsets, np.int64, len(rows) + 1) // 4
        return Rows(np.frombuffer(data, np.int32, offsets[-1]), offsets)
