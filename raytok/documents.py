"""A batch of text, held as Python strings or as UTF-8 bytes and converted only on demand."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from raytok.errors import InputError
from raytok.rows import Offsets, offsets_of, share

Utf8 = NDArray[np.uint8]

_TEXT_TYPES = {
    *(pa.string(), pa.large_string(), pa.string_view()),
    *(pa.binary(), pa.large_binary(), pa.binary_view()),
    pa.null(),
}

# Unlike `str.encode`, this leaves the UTF-8 with the string, where the CPU engines look for it.
_as_utf8 = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.POINTER(ctypes.c_ssize_t))(
    ("PyUnicode_AsUTF8AndSize", ctypes.pythonapi)
)


class Documents:
    """Document `i` is `strings[i]`, and also `utf8[offsets[i]:offsets[i + 1]]`.

    Bytes are checked to be UTF-8 by whichever engine reads them, so the check costs no pass
    of its own.
    """

    def __init__(self, text: list[str] | Utf8, offsets: Offsets) -> None:
        self._text = text
        self.offsets = offsets

    @classmethod
    def of(cls, texts: Any) -> Documents:
        """A caller's batch: strings in any iterable, or an Arrow array of text."""
        if isinstance(texts, pa.Array | pa.ChunkedArray):
            return cls._from_arrow(texts)
        if isinstance(texts, str | bytes | Mapping | pa.Table) or not isinstance(texts, Iterable):
            raise InputError(
                f"expected a list of strings or an Arrow string array, got {type(texts).__name__}"
            )
        return cls.from_strings(list(texts))

    @classmethod
    def from_strings(cls, strings: list[str]) -> Documents:
        try:
            sizes = [len(text) if str.isascii(text) else _measure(text) for text in strings]
        except (TypeError, UnicodeEncodeError):
            for row, text in enumerate(strings):
                utf8_size(text, f"item {row}")
            raise
        return cls(strings, np.fromiter(accumulate(sizes, initial=0), np.int64, len(sizes) + 1))

    @classmethod
    def concatenate(cls, batches: Sequence[Documents]) -> Documents:
        if len(batches) == 1:
            return batches[0]
        offsets = offsets_of(np.concatenate([batch.sizes for batch in batches]))
        if all(isinstance(batch._text, list) for batch in batches):
            return cls([text for batch in batches for text in batch.strings], offsets)
        return cls(np.concatenate([batch.utf8 for batch in batches]), offsets)

    @classmethod
    def _from_arrow(cls, column: pa.Array | pa.ChunkedArray) -> Documents:
        column = as_binary(column)
        if column.null_count:
            raise InputError(f"item {pc.index(column.is_null(), True)} is null, not text")
        if not len(column):
            return cls.of([])
        if isinstance(column, pa.ChunkedArray):
            column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
        _, offsets_buffer, data = column.buffers()
        offsets = np.frombuffer(offsets_buffer, np.int64, len(column) + 1, column.offset * 8)
        utf8 = np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]]
        return cls(utf8, offsets - offsets[0])

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __reduce__(self) -> tuple[type[Documents], tuple[Any, ...]]:
        return Documents, (self._text, self.offsets)

    @property
    def nbytes(self) -> int:
        return self.offsets.item(-1)

    @property
    def sizes(self) -> Offsets:
        return self.offsets[1:] - self.offsets[:-1]

    @property
    def strings(self) -> list[str]:
        return self._text if isinstance(self._text, list) else self._decoded

    @cached_property
    def _decoded(self) -> list[str]:
        view, bounds = self.utf8.data, self.offsets.tolist()
        try:
            return [str(view[a:b], "utf-8") for a, b in pairwise(bounds)]
        except UnicodeDecodeError:
            self.refuse_invalid_utf8()

    @cached_property
    def utf8(self) -> Utf8:
        if not isinstance(self._text, list):
            return self._text
        if len(self) == 1:
            return np.frombuffer(self._text[0].encode(), np.uint8)
        return self._from_arrow(pa.array(self._text, pa.large_string())).utf8

    def row(self, index: int) -> Utf8:
        if isinstance(self._text, list):
            return np.frombuffer(self._text[index].encode(), np.uint8)
        return self._text[self.offsets[index] : self.offsets[index + 1]]

    def slice(self, start: int, stop: int) -> Documents:
        offsets = self.offsets[start : stop + 1]
        if isinstance(self._text, list):
            return Documents(self._text[start:stop], offsets - offsets[0])
        return Documents(self._text[offsets[0] : offsets[-1]], offsets - offsets[0])

    def take(self, rows: Sequence[int]) -> Documents:
        if isinstance(self._text, list):
            return Documents([self._text[row] for row in rows], offsets_of(self.sizes[list(rows)]))
        return self._from_arrow(self._to_arrow().take(share(np.array(rows, np.int64))))

    def runs(self, max_bytes: int, bytes_per_row: int = 0) -> Iterator[tuple[int, int]]:
        """Divide the rows into runs `(start, stop)` of at most `max_bytes`, or of one row."""
        totals = self.offsets + bytes_per_row * np.arange(len(self.offsets))
        start = 0
        while start < len(self):
            stop = int(np.searchsorted(totals, totals[start] + max_bytes, "right")) - 1
            yield start, (start := max(stop, start + 1))

    def decoded(self) -> Documents:
        """The same batch, held as strings. This checks the UTF-8 on the way."""
        return Documents(self.strings, self.offsets)

    def check_utf8(self) -> None:
        if not isinstance(self._text, list):
            try:
                self._to_arrow().cast(pa.large_string())
            except pa.ArrowInvalid:
                self.refuse_invalid_utf8()

    def refuse_invalid_utf8(self) -> NoReturn:
        """Name the first byte that is not UTF-8, for a caller who has found that one exists."""
        for row in range(len(self)):
            try:
                str(self.row(row).data, "utf-8")
            except UnicodeDecodeError as error:
                raise InputError(
                    f"item {row} is not valid UTF-8 at byte {error.start} ({error.reason})"
                ) from None
        raise AssertionError("valid UTF-8 was taken for invalid")

    def _to_arrow(self) -> pa.LargeBinaryArray:
        buffers = [None, pa.py_buffer(self.offsets), pa.py_buffer(self.utf8)]
        return pa.Array.from_buffers(pa.large_binary(), len(self), buffers)


def holds_text(kind: pa.DataType) -> bool:
    return (kind.value_type if pa.types.is_dictionary(kind) else kind) in _TEXT_TYPES


def as_binary(column: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Any of Arrow's ways to hold text, as `large_binary`."""
    if not holds_text(column.type):
        raise InputError(f"expected text, got Arrow values of type {column.type}")
    if pa.types.is_dictionary(column.type):  # widen first: decoded, the text may pass 2 GiB
        column = column.cast(pa.dictionary(column.type.index_type, pa.large_binary()))
    return column.cast(pa.large_binary())


def _measure(text: str) -> int:
    size = ctypes.c_ssize_t()
    _as_utf8(text, size)
    return size.value


def utf8_size(text: object, name: str) -> int:
    """The size of `text` in UTF-8, or an error that calls it `name`."""
    if not isinstance(text, str):
        raise InputError(f"{name} is {'null' if text is None else type(text).__name__}, not text")
    try:
        return len(text) if text.isascii() else _measure(text)
    except UnicodeEncodeError as error:
        raise InputError(
            f"{name} has a lone surrogate, U+{ord(text[error.start]):04X}, "
            f"at character {error.start}; it cannot be written as UTF-8"
        ) from None
