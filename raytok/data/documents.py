"""A batch of text, held as Python strings or as UTF-8 bytes and converted only on demand."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from raytok.data.rows import Nulls, Offsets, offsets_of, runs_within, share, validity
from raytok.errors import InputError
from raytok.forks import lazy

Utf8 = NDArray[np.uint8]

_BINARY = pa.large_binary()
_TEXT_TYPES = {
    *(pa.string(), pa.large_string(), pa.string_view()),
    *(pa.binary(), pa.large_binary(), pa.binary_view()),
    pa.null(),
}


class Documents:
    """Document `i` is `strings[i]`, and also `utf8[offsets[i]:offsets[i + 1]]`.

    The text is checked by whichever engine reads it, so the check costs no pass of its own. Strings
    are also checked when they are first measured, which converts them.
    """

    def __init__(
        self, text: list[str] | Utf8, offsets: Offsets | None = None, is_valid: bool = False
    ) -> None:
        self.is_valid = is_valid
        """Its bytes are known to be UTF-8."""
        self._strings = text if isinstance(text, list) else None
        self._bytes = None if isinstance(text, list) or offsets is None else (text, offsets)

    @classmethod
    def of(cls, texts: Any) -> Documents:
        """A caller's batch: strings in any iterable, or an Arrow array of text."""
        if type(texts) is list:
            return cls(texts.copy())
        if isinstance(texts, pa.Array | pa.ChunkedArray):
            return cls._from_arrow(texts)
        if getattr(texts, "columns", None) is not None:  # iterating would give their names
            raise InputError(
                f'got a whole {type(texts).__name__}; pick a column, as in data["text"]'
            )
        if isinstance(texts, str | bytes | Mapping) or not isinstance(texts, Iterable):
            raise InputError(
                f"expected a list of strings or an Arrow string array, got {type(texts).__name__}"
            )
        return cls(list(texts))

    @classmethod
    def concatenate(cls, batches: Sequence[Documents]) -> Documents:
        if len(batches) == 1:
            return batches[0]
        offsets = offsets_of(np.concatenate([batch.sizes for batch in batches]))
        utf8 = np.concatenate([batch.utf8 for batch in batches])
        return cls(utf8, offsets, all(batch.is_valid for batch in batches))

    @classmethod
    def _from_arrow(cls, column: pa.Array | pa.ChunkedArray) -> Documents:
        column = as_binary(column)
        if column.null_count:
            raise InputError(f"item {pc.index(column.is_null(), True)} is null, not text")
        if not len(column):
            return cls([])
        if isinstance(column, pa.ChunkedArray):
            column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
        _, offsets_buffer, data = column.buffers()
        offsets = np.frombuffer(offsets_buffer, np.int64, len(column) + 1, column.offset * 8)
        utf8 = np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]]
        return cls(utf8, offsets - offsets[0])

    def __len__(self) -> int:
        return len(self.offsets) - 1 if self._strings is None else len(self._strings)

    def __reduce__(self) -> tuple[type[Documents], tuple[Any, ...]]:
        return Documents, (self.utf8, self.offsets)  # pickling strings would attach UTF-8 to them

    @property
    def holds_strings(self) -> bool:
        """And no bytes yet."""
        return self._bytes is None

    @lazy
    def nbytes(self) -> int:
        """An engine that reads the strings sets this, having counted on the way."""
        return self.offsets.item(-1)

    @property
    def rough_bytes(self) -> int:
        """Without reading any text: for strings, their characters."""
        try:
            return sum(map(len, self.strings)) if self.holds_strings else self.nbytes
        except TypeError:
            self.refuse_bad_text()

    @property
    def rough_sizes(self) -> Offsets:
        """Of each document, likewise."""
        if not self.holds_strings:
            return self.sizes
        try:
            return np.fromiter(map(len, self.strings), np.int64, len(self))
        except TypeError:
            self.refuse_bad_text()

    @property
    def sizes(self) -> Offsets:
        return np.diff(self.offsets)

    @property
    def strings(self) -> list[str]:
        if self._strings is None:
            view, bounds = self.utf8.data, self.offsets.tolist()
            try:
                self._strings = [str(view[a:b], "utf-8") for a, b in pairwise(bounds)]
            except UnicodeDecodeError:
                self.refuse_bad_text()
        return self._strings

    @property
    def utf8(self) -> Utf8:
        return self._encoded()[0]

    @property
    def offsets(self) -> Offsets:
        return self._encoded()[1]

    def _encoded(self) -> tuple[Utf8, Offsets]:
        if self._bytes is None:
            try:
                rows = list(map(str.encode, self.strings))
            except (TypeError, UnicodeEncodeError):
                self.refuse_bad_text()
            self._bytes = np.frombuffer(b"".join(rows), np.uint8), offsets_of(list(map(len, rows)))
        return self._bytes

    def row(self, index: int) -> Utf8:
        return self.utf8[self.offsets[index] : self.offsets[index + 1]]

    def slice(self, start: int, stop: int) -> Documents:
        offsets = self.offsets[start : stop + 1]
        return Documents(self.utf8[offsets[0] : offsets[-1]], offsets - offsets[0])

    def take(self, rows: Sequence[int]) -> Documents:
        return self._from_arrow(self.to_arrow().take(share(np.array(rows, np.int64))))

    def runs(self, max_bytes: int, bytes_per_row: int = 0) -> Iterator[tuple[int, int]]:
        return runs_within(self.offsets, max_bytes, bytes_per_row)

    def check_utf8(self) -> None:
        self._encoded()
        if self._strings is None and not self.is_valid:
            try:
                self.to_arrow(pa.large_string()).validate(full=True)
            except pa.ArrowInvalid:
                self.refuse_bad_text()
        self.is_valid = True

    def refuse_bad_text(self) -> NoReturn:
        """Name the first item that is not text, for a caller who has found that one exists."""
        for row, text in enumerate(self._strings or ()):
            utf8_size(text, f"item {row}")
        for row in range(len(self)):
            try:
                str(self.row(row).data, "utf-8")
            except UnicodeDecodeError as error:
                raise InputError(
                    f"item {row} is not valid UTF-8 at byte {error.start} ({error.reason})"
                ) from None
        raise AssertionError("valid UTF-8 was taken for invalid")

    def to_arrow(self, kind: pa.DataType = _BINARY, nulls: Nulls | None = None) -> pa.Array:
        buffers = [validity(nulls), pa.py_buffer(self.offsets), pa.py_buffer(self.utf8)]
        return pa.Array.from_buffers(kind, len(self), buffers)


def holds_text(kind: pa.DataType) -> bool:
    return (kind.value_type if pa.types.is_dictionary(kind) else kind) in _TEXT_TYPES


def as_binary(column: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Any of Arrow's ways to hold text, as `large_binary`."""
    if not holds_text(column.type):
        raise InputError(f"expected text, got Arrow values of type {column.type}")
    if pa.types.is_dictionary(column.type):  # widen first: decoded, the text may pass 2 GiB
        column = column.cast(pa.dictionary(column.type.index_type, pa.large_binary()))
    return column.cast(pa.large_binary())


def utf8_size(text: object, name: str) -> int:
    """The size of `text` in UTF-8, or an error that calls it `name`."""
    if not isinstance(text, str):
        raise InputError(f"{name} is {'null' if text is None else type(text).__name__}, not text")
    try:
        return len(text) if text.isascii() else len(text.encode())
    except UnicodeEncodeError as error:
        raise InputError(
            f"{name} has a lone surrogate, U+{ord(text[error.start]):04X}, "
            f"at character {error.start}; it cannot be written as UTF-8"
        ) from None
