"""CSV and TSV. Every cell is text, so `007` and `NA` stay as they are."""

import csv
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import pyarrow as pa

from raytok.datasets.inputs import InputFile
from raytok.datasets.options import JobOptions
from raytok.datasets.readers.lines import (
    TO_THE_END,
    LineReader,
    TextStream,
    not_utf8,
    read_lines,
    text_slice,
)
from raytok.datasets.readers.reader import (
    Batch,
    Faults,
    Slice,
    Survey,
    batches_of,
    find_column,
    find_columns,
    no_such_column,
)
from raytok.errors import DatasetError

SEPARATORS = ",\t;|"
MAX_TITLE_LINES = 20

_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")

Record = tuple[list[str] | csv.Error, list[bytes]]
"""The cells, or why there are none, and the lines that they came from."""


@dataclass(frozen=True)
class _Dialect:
    separator: str
    padded: bool
    """A space follows each separator."""
    newline: bytes

    def records(self, lines: Iterable[bytes]) -> Iterator[Record]:
        taken: list[bytes] = []

        def decoded() -> Iterator[str]:
            for line in lines:
                taken.append(line)
                yield (line + self.newline).decode(errors="surrogateescape")

        csv.field_size_limit(sys.maxsize)
        reader = csv.reader(
            decoded(), delimiter=self.separator, skipinitialspace=self.padded, strict=True
        )
        while True:
            try:
                yield next(reader), taken
            except StopIteration:
                return
            except csv.Error as error:
                yield error, taken
            taken = []


@dataclass(frozen=True)
class _Layout:
    dialect: _Dialect
    header_lines: int
    width: int
    columns: tuple[int, ...]
    """Of the text, then of what is kept."""


class DelimitedReader(LineReader):
    def __init__(self, usual_separator: str) -> None:
        self._separators = sorted(SEPARATORS, key=lambda separator: separator != usual_separator)

    def survey(self, file: InputFile, options: JobOptions) -> Survey:
        stream = TextStream(file)
        if not stream.head.strip():
            return Survey([])
        layout = self._find_header(file, stream, options)
        # A cell may hold a newline, so only parsing can tell where a row starts.
        slices, start, position = [], 0, stream.position
        lines = stream.lines(TO_THE_END)
        position += sum(len(line) + 1 for line in islice(lines, layout.header_lines))
        for _, taken in layout.dialect.records(lines):
            position += sum(map(len, taken)) + len(taken)
            if position - start >= options.shard_bytes:
                slices.append(text_slice(stream, file, start, start := position, layout))
        if position > start:
            slices.append(text_slice(stream, file, start, position, layout))
        return Survey(slices, dict.fromkeys(options.keep, pa.large_string()))

    def _find_header(self, file: InputFile, stream: TextStream, options: JobOptions) -> _Layout:
        """The first line that, with some separator, has a cell named as the text column."""
        lines = stream.head.split(stream.newline)[:MAX_TITLE_LINES]
        widest: list[str] = []
        for index, line in enumerate(lines):
            for separator in self._separators:
                padded = line.count(separator.encode() + b" ") == line.count(separator.encode()) > 0
                dialect = _Dialect(separator, padded, stream.newline)
                cells, _ = next(dialect.records([line]))
                if isinstance(cells, csv.Error):
                    continue
                if options.column in cells or find_column(options.column, cells):
                    columns = tuple(map(cells.index, find_columns(file, cells, options)))
                    return _Layout(dialect, index + 1, len(cells), columns)
                widest = max(widest, cells, key=len)
        raise DatasetError(f"{file.name}: {no_such_column(options.column, widest, options)}")

    def read(self, part: Slice, options: JobOptions, faults: Faults) -> Iterator[Batch]:
        return batches_of(_rows(part, faults), options)


def _rows(part: Slice, faults: Faults) -> Iterator[tuple[int, int, Any, Any]]:
    layout: _Layout = part.details
    lines = read_lines(part)
    done = len(list(islice(lines, 0 if part.start else layout.header_lines)))
    for cells, taken in layout.dialect.records(lines):
        number, done = done + 1, done + len(taken)
        raw = layout.dialect.newline.join(taken)
        if isinstance(cells, csv.Error):
            cause = f'broken quoting ({cells}); a " inside a cell is written "" in a quoted cell'
            faults.reject(number, cause, raw)
        elif not raw.strip() or (len(cells) > 1 and not any(cells)):
            continue  # an empty line, or a spreadsheet's empty row
        elif len(cells) < layout.width or any(cells[layout.width :]):
            faults.reject(number, f"{len(cells)} cells, but the header has {layout.width}", raw)
        else:
            text, *kept = used = [cells[column] for column in layout.columns]
            try:
                if any(not cell.isascii() and _ESCAPED_BYTE.search(cell) for cell in used):
                    raw.decode()
            except UnicodeDecodeError as error:
                faults.reject(number, not_utf8(error), raw)
            else:
                yield number, len(raw), text, kept
    faults.note_extent(done)
