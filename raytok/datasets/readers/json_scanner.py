"""Reads JSON Lines into Arrow columns in C++, and leaves the lines that it stops at to Python."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from raytok.data.documents import Documents
from raytok.datasets.options import JobOptions
from raytok.datasets.readers.json_rows import parse_rows
from raytok.datasets.readers.lines import Block, Text
from raytok.datasets.readers.reader import (
    BYTES_PER_ROW,
    FULL_BATCH_BYTES,
    Batch,
    Faults,
    batches_of,
)
from raytok.engines.native import _native

SLOW_BYTES = 32 * 1024
"""Python reads about this much from an odd line on, so that many of them make few batches."""

_STRING, _NULL, _INTEGER = 1, 2, 4
_NEWLINE = re.compile(b"\n")


def scan(
    text: Text, blocks: Iterable[Block], number: int, options: JobOptions, faults: Faults
) -> Iterator[Batch]:
    """`number` is that of the line before the first."""
    names = list(dict.fromkeys([options.column, *options.keep]))
    scanner = _native.JsonLines(names, not options.is_corpus)

    def scanned() -> Iterator[Batch]:
        if scanner.rows:
            numbers, columns = scanner.take()
            by_name = dict(zip(names, columns, strict=True))
            kept = {name: _kept(*by_name[name]) for name in options.keep}
            yield Batch(_strings(*columns[0]), kept, numbers, is_valid=True)

    for block in blocks:
        at, size = 0, len(block)
        while at < size:
            taken, number = scanner.scan(np.frombuffer(block, np.uint8)[at:], number)
            if (at := at + taken) < size:
                yield from scanned()
                stop = _end_of_line(block, at + SLOW_BYTES) if taken else size
                lines = text.split(block if stop - at == size else memoryview(block)[at:stop])
                rows = parse_rows(enumerate(lines, number + 1), options, faults)
                yield from batches_of(rows, options)
                at, number = stop, number + len(lines)
        if isinstance(block, bytearray):
            block.clear()  # it may be a giant
        if scanner.nbytes + BYTES_PER_ROW * scanner.rows >= FULL_BATCH_BYTES:
            yield from scanned()
    yield from scanned()
    faults.note_extent(number)


def _end_of_line(block: Block, at: int) -> int:
    return found.end() if (found := _NEWLINE.search(block, at)) else len(block)


def _strings(utf8: Any, offsets: Any, kinds: Any) -> pa.Array:
    nulls = kinds == _NULL
    return Documents(utf8, offsets).to_arrow(pa.large_string(), nulls if nulls.any() else None)


def _kept(utf8: Any, offsets: Any, kinds: Any) -> pa.Array | list[Any]:
    """In the type that PyArrow would choose for the parsed values."""
    strings, found = _strings(utf8, offsets, kinds), np.bitwise_or.reduce(kinds) & ~np.uint8(_NULL)
    if not found:
        return pa.nulls(len(kinds))
    if found in (_STRING, _INTEGER):
        return strings.cast(pa.string() if found == _STRING else pa.int64())
    pairs = zip(strings.to_pylist(), kinds.tolist(), strict=True)
    return [value if kind <= _NULL else json.loads(value) for value, kind in pairs]
