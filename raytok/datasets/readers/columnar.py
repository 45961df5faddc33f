"""What Parquet and Arrow files share: rows come in units that can be opened one by one."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import pyarrow as pa

from raytok.data.documents import holds_text
from raytok.datasets.inputs import InputFile
from raytok.datasets.options import JobOptions
from raytok.datasets.readers.reader import (
    BATCH_BYTES,
    Batch,
    Faults,
    Slice,
    Survey,
    find_columns,
    parked_cursors,
)
from raytok.errors import DatasetError


@dataclass(frozen=True)
class Start:
    """Where reading a slice begins."""

    unit: int
    row: int
    columns: tuple[str, ...]


class _Cursor:
    def __init__(self, batches: Iterator[pa.RecordBatch], position: int) -> None:
        self._batches, self._rest, self.position = batches, None, position

    def read_to(self, stop: int) -> Iterator[pa.RecordBatch]:
        while self.position < stop:
            batch = self._rest or next(self._batches, None)
            if batch is None:
                raise OSError("it has fewer rows than it had when the job was planned")
            head, self._rest = batch[: stop - self.position], batch[stop - self.position :]
            self.position += len(head)
            yield head


class ColumnarReader(ABC):
    place_name = "row"

    @abstractmethod
    def schema(self, file: InputFile) -> pa.Schema: ...

    @abstractmethod
    def units(self, file: InputFile, column: str) -> Iterator[tuple[int, int]]:
        """The rows in each unit, and its bytes in `column`."""

    @abstractmethod
    def batches(self, file: InputFile, start: Start) -> Iterator[pa.RecordBatch]:
        """From the start of a unit to the end of the file."""

    def survey(self, file: InputFile, options: JobOptions) -> Survey:
        schema = self.schema(file)
        text, *kept = columns = tuple(find_columns(file, schema.names, options))
        kind = schema.field(text).type
        if not holds_text(kind) and not _holds_messages(kind):
            raise DatasetError(
                f'{file.name}: column "{text}" holds {kind}, not text or messages; pass --column'
            )
        slices: list[Slice] = []
        row = 0
        for unit, (rows, nbytes) in enumerate(self.units(file, text)):
            start, count = Start(unit, row, columns), min(round(nbytes / options.shard_bytes), rows)
            if count > 1:
                bounds = pairwise(row + rows * i // count for i in range(count + 1))
                slices += [Slice(file, a, b, nbytes // count, unit, start) for a, b in bounds]
            elif slices and slices[-1].nbytes + nbytes <= options.shard_bytes:
                last = slices[-1]
                slices[-1] = replace(last, stop=row + rows, nbytes=last.nbytes + nbytes)
            elif rows:
                slices.append(Slice(file, row, row + rows, nbytes, None, start))
            row += rows
        types = [_without_dictionary(schema.field(name).type) for name in kept]
        return Survey(slices, dict(zip(options.keep, types, strict=True)))

    def read(self, part: Slice, options: JobOptions, faults: Faults) -> Iterator[Batch]:
        start: Start = part.details
        cursor = parked_cursors.take(part) or _Cursor(self.batches(part.file, start), start.row)
        for _ in cursor.read_to(part.start):
            pass
        place = 1
        for batch in cursor.read_to(part.stop):
            step = max(len(batch) * BATCH_BYTES // max(batch.nbytes, 1), 1)
            for offset in range(0, len(batch), step):
                rows = batch[offset : offset + step]
                values, *kept = (rows[name] for name in start.columns)
                places = range(place, place := place + len(rows))
                yield Batch(values, dict(zip(options.keep, kept, strict=True)), places)
        faults.note_extent(part.stop - part.start)
        parked_cursors.park(part, cursor)

    def places_before(self, part: Slice) -> int:
        return part.start


def _holds_messages(kind: pa.DataType) -> bool:
    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind)
    return bool(is_list and pa.types.is_struct(kind.value_type))


def _without_dictionary(kind: pa.DataType) -> pa.DataType:
    """An Arrow file cannot change a dictionary between batches."""
    return kind.value_type if pa.types.is_dictionary(kind) else kind
