"""Finds where rows of JSON begin and end, when any may take several lines and any may be broken.

Inside a valid object, a line break has one of `{[,:` before it or one of `}],:` after it. Any other
line break is a *seam*, which no row spans. Two bytes tell that, so a file can be cut at a seam
without reading up to it. The lines between two seams are a *run*, and nearly always one row. Only a
run that is not valid JSON is divided further, by its brackets and its indentation.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import accumulate

from msgspec import Raw
from msgspec.json import Decoder

from raytok.datasets.readers.lines import MAX_ROW_BYTES
from raytok.datasets.readers.reader import Faults

_BEFORE_A_VALUE = {b"{", b"[", b",", b":", b""}  # the last stands for a byte that is not known
_VALIDATOR = Decoder(Raw)
_NEXT_VALUE = re.compile(rb"(?:\s*[\r\n])?([ \t]*)[^\s\]},:]")
_OPENS_AN_OBJECT = re.compile(rb"[ \t]*(?:\xef\xbb\xbf)?\{")
_INDENT = re.compile(rb"[ \t]*")
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?')


def is_seam(last_visible: bytes, following: bytes, margin: int) -> bool:
    """Tells whether a line break is a seam. Text that is indented beyond `margin` begins no row,
    because it is more likely to be inside one that has lost a comma."""
    if last_visible in _BEFORE_A_VALUE:
        return False
    found = _NEXT_VALUE.match(following)
    return found is not None and len(found[1]) <= margin


def indent_of(line: bytes) -> int:
    found = _INDENT.match(line)
    return found.end() if found else 0


def runs(lines: Iterable[bytes]) -> Iterator[list[bytes]]:
    """Groups lines into runs. Blank lines go with the run before them."""
    run: list[bytes] = []
    last_visible, margin, nbytes = b"}", MAX_ROW_BYTES, 0
    for line in lines:
        # This is `is_seam`, but it settles nearly every line without a call.
        start = line[:1]
        may_begin_a_row = last_visible not in _BEFORE_A_VALUE and start != b"}"
        begins_a_row = may_begin_a_row and (start == b"{" or is_seam(last_visible, line, margin))
        if begins_a_row or nbytes > MAX_ROW_BYTES:
            if run:
                yield run
            run, margin, nbytes = [], 0 if start == b"{" else indent_of(line), 0
        run.append(line)
        nbytes += len(line)
        last_visible = line.rstrip()[-1:] or last_visible
    if run:
        yield run


def numbered_rows(
    lines: Iterable[bytes], number: int, faults: Faults
) -> Iterator[tuple[int, bytes]]:
    """Yields each row with the number of its first line. `number` is that of the line before."""
    for run in runs(lines):
        whole = b"\n".join(run)
        if len(run) == 1 or (run[-1].strip() and is_json(whole)):
            yield number + 1, whole
        else:
            yield from ((number + 1 + index, row) for index, row in _rows_in(run))
        number += len(run)
    faults.note_extent(number)


def is_json(text: bytes) -> bool:
    try:
        _VALIDATOR.decode(text)
    except (ValueError, RecursionError):
        return False
    return True


def _rows_in(run: list[bytes]) -> Iterator[tuple[int, bytes]]:
    whole = _joined(run)
    if is_json(whole):
        yield 0, whole
        return
    depths = list(accumulate(map(_brackets_opened, run), initial=0))
    lowest_from = list(accumulate(reversed(depths), min))[::-1]

    def follows(start: int, index: int) -> bool:
        """Tells whether a line begins the next row, after one that was cut off."""
        is_enclosed = lowest_from[index] < depths[index]
        is_indented = indent_of(run[index]) > indent_of(run[start])
        return bool(_OPENS_AN_OBJECT.match(run[index])) and not (is_enclosed or is_indented)

    start = 0
    while start < len(run):
        later = range(start + 1, len(run))
        if lowest_from[start + 1] <= depths[start]:
            stops = (index for index in later if depths[index] <= depths[start])
        else:
            stops = (index for index in later if follows(start, index))
        stop = next(stops, len(run))
        yield start, _joined(run[start:stop])
        start = stop


def _brackets_opened(line: bytes) -> int:
    bare = _STRING.sub(b"", line)
    return bare.count(b"{") + bare.count(b"[") - bare.count(b"}") - bare.count(b"]")


def _joined(lines: list[bytes]) -> bytes:
    """Joins a row's lines, without the blank ones at its end."""
    stop = len(lines)
    while stop and not lines[stop - 1].strip():
        stop -= 1
    return b"\n".join(lines[:stop])
