"""What every reader has in common."""

import sys
import threading
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import pyarrow as pa

from raytok.data.rows import Offsets
from raytok.datasets.locations import InputFile
from raytok.datasets.options import JobOptions
from raytok.datasets.readers.tape import Tape
from raytok.settings import MIB

BATCH_BYTES = 4 * MIB
"""How much text is read, encoded and written at a time."""
FULL_BATCH_BYTES = 3 * MIB
"""A batch of this size waits for no more."""
BYTES_PER_ROW = 64
"""What a row counts for besides its text, so that empty rows fill a batch too."""

TO_THE_END = sys.maxsize
STREAM = "stream"
"""The origin of a whole file that is to be cut into slices while it is read."""

Row = tuple[int, int, Any, Sequence[Any]]
"""Its place, its size, its value and its kept values."""

_MAX_PARKED_CURSORS = 2


@dataclass(frozen=True)
class Slice:
    """A stretch of one file: bytes of a text format, or rows of a columnar one."""

    file: InputFile
    start: int
    stop: int
    nbytes: int
    """About how much text it holds."""
    origin: Hashable = None
    """Set if it can only be reached by reading on from there, like the others that share it."""
    details: Any = None
    """What its reader learned about the file in the survey."""
    tape: Tape | None = None
    """Its text, if it was cut from a stream."""
    bytes_left: int = 0
    """Of that stream's files."""

    @classmethod
    def unread(cls, file: InputFile, details: Any = None, origin: Hashable = None) -> "Slice":
        """All of a file that is not read before it is encoded."""
        return cls(file, 0, TO_THE_END, file.size, origin, details)


@dataclass(frozen=True)
class Survey:
    slices: list[Slice]
    kept_types: dict[str, pa.DataType] = field(default_factory=dict)


@dataclass(frozen=True)
class Batch:
    """Columns as Arrow arrays or as lists."""

    values: Any
    """Text, bytes that should be text, nulls, or a `Record` for each row that is more."""
    kept: dict[str, Any]
    places: Sequence[int] | Offsets
    """Each row's line or row number, counted from 1 at the start of the slice."""
    is_valid: bool = False
    """Its text is known to be UTF-8."""


class Faults(Protocol):
    def reject(self, place: int, cause: str, content: str | bytes) -> None:
        """Report a bad row. This raises, unless bad rows are being skipped."""

    def stop(self, place: int, cause: str) -> None:
        """Raise, for a fault that skipping one row would not get past."""

    def mend(self, text: str) -> str:
        """The text with each lone surrogate replaced by U+FFFD, and counted."""

    def note_extent(self, places: int) -> None:
        """Say how many lines or rows the slice had, so that later ones can be numbered."""


class Reader(Protocol):
    place_name: str

    def survey(self, file: InputFile, options: JobOptions, streams: bool) -> Survey:
        """Check the file, and divide it into slices of about `shard_bytes`. With `streams`, leave
        it whole if that would take reading it."""

    def read(self, part: Slice, options: JobOptions, faults: Faults) -> Iterator[Batch]: ...

    def places_before(self, part: Slice, options: JobOptions) -> int:
        """May be slow: it is only asked when the job is about to stop."""


def batches_of(rows: Iterable[Row], options: JobOptions) -> Iterator[Batch]:
    pending: list[Row] = []

    def batch() -> Batch:
        places, _, values, kept = zip(*pending, strict=True)
        columns = map(list, zip(*kept, strict=True))
        return Batch(list(values), dict(zip(options.keep, columns, strict=True)), places)

    nbytes = 0
    for row in rows:
        pending.append(row)
        if (nbytes := nbytes + row[1] + BYTES_PER_ROW) >= BATCH_BYTES:
            yield batch()
            pending, nbytes = [], 0
    if pending:
        yield batch()


class _ParkedCursors:
    """Open files, left where a slice ended. The same worker usually gets the next slice, and
    carries on from there instead of decompressing the file from its start again."""

    def __init__(self) -> None:
        self._cursors: dict[Hashable, Any] = {}
        self._lock = threading.Lock()

    def take(self, part: Slice) -> Any:
        with self._lock:
            cursor = self._cursors.pop((part.file, part.origin, part.details), None)
        return cursor if cursor is not None and cursor.position <= part.start else None

    def park(self, part: Slice, cursor: Any) -> None:
        if part.origin is not None:
            with self._lock:
                self._cursors[part.file, part.origin, part.details] = cursor
                if len(self._cursors) > _MAX_PARKED_CURSORS:
                    del self._cursors[next(iter(self._cursors))]


parked_cursors = _ParkedCursors()
