"""Reads CSV and TSV. Every cell is text, so `007` and `NA` stay as they are."""

import csv
import re
from collections.abc import Iterator
from itertools import chain, islice

import pyarrow as pa

from raytok.datasets.locations import InputFile
from raytok.datasets.options import JobOptions
from raytok.datasets.readers.columns import MISSING
from raytok.datasets.readers.dialect import MAX_TITLE_LINES, HeaderSearch, Layout
from raytok.datasets.readers.lines import (
    LineReader,
    TextStream,
    not_utf8,
    open_slice,
)
from raytok.datasets.readers.partitions import kept_partitions, with_partitions
from raytok.datasets.readers.reader import (
    STREAM,
    TO_THE_END,
    Batch,
    Faults,
    Row,
    Slice,
    Survey,
    batches_of,
)
from raytok.errors import InputError, message_of
from raytok.options import option
from raytok.training.forms import may_be_a_chat

_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")


class DelimitedReader(LineReader):
    def __init__(self, usual_separator: str) -> None:
        self._usual_separator = usual_separator

    def slices(self, stream: TextStream, options: JobOptions) -> Iterator[Slice]:
        """A cell may hold a newline, so only parsing can tell where a row starts."""
        stream.skip_lines(options.skip_rows)
        position = stream.position
        layout, lines = self._find_layout(
            stream.file, stream.lines(TO_THE_END), stream.newline, options
        )
        if layout is None:
            return iter(())
        header = stream.newline.join([*islice(lines, layout.header_lines), b""])
        stream.passed(header)
        rows = (taken for _, taken in layout.dialect.rows(lines))
        return stream.slices_at_rows(rows, position + len(header), options, layout)

    def survey(self, file: InputFile, options: JobOptions) -> Survey:
        kept = dict.fromkeys(options.keep, pa.large_string())
        if not file.is_remote:
            self.slices(TextStream(file, options), options)  # which checks the header
        return Survey([Slice.unread(file, origin=STREAM)], kept)

    def read(self, part: Slice, options: JobOptions, faults: Faults) -> Iterator[Batch]:
        stream, done = open_slice(part, options)
        layout, lines = part.details, stream.lines(part.stop)
        done += len(list(islice(lines, 0 if part.start else layout.header_lines)))
        batches = batches_of(_rows(lines, done, layout, options, faults), options)
        return with_partitions(batches, part.file, options)

    def _find_layout(
        self, file: InputFile, lines: Iterator[bytes], newline: bytes, options: JobOptions
    ) -> tuple[Layout | None, Iterator[bytes]]:
        """Returns the layout, or None if every line is blank, and the same lines again."""
        top: list[bytes] = []
        filled = 0
        for line in lines:
            top.append(line)
            filled += bool(line.strip())
            if filled == MAX_TITLE_LINES:
                break
        partitions = kept_partitions(file, options)
        search = HeaderSearch(top, newline, self._usual_separator, partitions, options)
        return search.find() if filled else None, chain(top, lines)


def _rows(
    lines: Iterator[bytes], done: int, layout: Layout, options: JobOptions, faults: Faults
) -> Iterator[Row]:
    only = layout.sources[0][1] if options.takes_text else None
    is_corpus = options.is_corpus
    used = [index for _, index in layout.sources]
    used += [index for index in layout.kept if index is not None]
    for cells, taken in layout.dialect.rows(lines):
        number, done = done + 1, done + len(taken)
        raw = layout.dialect.newline.join(taken)
        try:
            if isinstance(cells, csv.Error):
                raise InputError(
                    f'broken quoting ({cells}); a " inside a cell is written "" in a quoted cell, '
                    f"and a file that has no quoted cells needs {option('quoting', 'none')}"
                )
            if not raw.strip() or (len(cells) > 1 and not any(cells)):
                continue  # an empty line, or a spreadsheet's empty row
            if len(taken) > 1 or len(cells) != layout.width:
                _check_shape(cells, taken, layout, options)
            if not raw.isascii() and any(_ESCAPED_BYTE.search(cells[index]) for index in used):
                raw.decode()
        except UnicodeDecodeError as error:
            faults.reject(number, not_utf8(error), raw)
        except InputError as error:
            swallowed = _rows_among(taken[1:], layout)
            if options.skip_bad_rows and swallowed:
                faults.stop(
                    number,
                    f'a " that is left open here swallows {swallowed:,} lines that look like rows, '
                    "and skipping it would lose them; mend it, or pass "
                    f"{option('quoting', 'none')}",
                )
            faults.reject(number, message_of(error), raw)
        else:
            is_plain = only is not None and (is_corpus or not may_be_a_chat(cells[only]))
            value = cells[only or 0] if is_plain else {n: cells[i] for n, i in layout.sources}
            kept = [MISSING if index is None else cells[index] for index in layout.kept]
            yield number, len(raw), value, kept
    faults.note_extent(done)


def _rows_among(lines: list[bytes], layout: Layout) -> int:
    separator = layout.dialect.separator.encode()
    return sum(line.count(separator) >= layout.width - 1 for line in lines if line.strip())


def _check_shape(cells: list[str], lines: list[bytes], layout: Layout, options: JobOptions) -> None:
    may_be_bare = layout.dialect.separator == "\t" and options.quoting is None
    if len(cells) < layout.width or any(cells[layout.width :]):
        advice = f"; if its quotes are text, pass {option('quoting', 'none')}"
        raise InputError(
            f"{len(cells)} cells, but the header has {layout.width}"
            + advice * (may_be_bare and b'"' in lines[0])
        )
    are_rows = all(line.count(b"\t") == layout.width - 1 > 0 for line in lines if line.strip())
    if may_be_bare and len(lines) > 1 and are_rows:
        raise InputError(
            f'a " joins {len(lines)} lines that each look like a row; '
            f"pass {option('quoting', 'none')}, or {option('quoting', 'minimal')} if they are one"
        )


CSV, TSV = DelimitedReader(","), DelimitedReader("\t")
