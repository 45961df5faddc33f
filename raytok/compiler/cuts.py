"""Finds safe cuts in a text. `cut_rules` says what they are."""

import re
import string
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from raytok.cache import Tables, within
from raytok.compiler import unicode
from raytok.compiler.automaton import Flags
from raytok.compiler.cut_rules import derive_cut_rules
from raytok.compiler.model import read_model
from raytok.compiler.pipeline import describe
from raytok.compiler.unicode import Points
from raytok.data.documents import Utf8
from raytok.loading.reference import Reference

Span = tuple[int, int]
Text = str | Utf8
"""Positions count characters in the first, and bytes in the second."""

LOOKAHEAD = 2
"""How many characters after a cut it depends on."""

FIRST_WINDOW = 128
MAX_WINDOW = 1 << 16
_CONTEXT_BYTES = 12  # a window's edge may cost three characters
_SPACE = ord(" ")


def compile_cuts(reference: Reference) -> Tables:
    """The tables of `Cuts`, or an `EngineError` for a tokenizer whose pipeline is not known."""
    return derive_cut_rules(describe(reference), read_model(reference))[0].tables()


class Cuts:
    def __init__(self, tables: Tables) -> None:
        self._left, self._right = within(tables, "left"), within(tables, "right")
        self._pairs, self._after_gap = tables["pairs"], within(tables, "after_gap")
        self.gap = int(tables["gap"][0])
        """How much to leave out at a cut: the space that the right side will get back."""

        # Most text has a space between two letters close by, and a regex finds that quickest.
        letters = unicode.points_of(string.ascii_letters)
        x, z = (points.ravel() for points in np.meshgrid(letters, letters, indexing="ij"))
        safe = self._safe(x, np.full_like(x, _SPACE), z).reshape(len(letters), -1)
        before = unicode.text_of(letters[safe.all(axis=1)])
        self._between_words = re.compile(f"(?<=[{before}]) [A-Za-z]" if before else "(?!)")

    def near(self, text: str, start: int) -> int | None:
        """Some safe cut in the `FIRST_WINDOW` characters from `start`."""
        if found := self._between_words.search(text, start, start + FIRST_WINDOW):
            return found.start()
        cuts = self.within(text, start, start + FIRST_WINDOW)
        return int(cuts[0]) if len(cuts) else None

    def after(self, text: Text, start: int) -> int | None:
        """The first safe cut at or after `start`."""
        window = FIRST_WINDOW
        while start < len(text):
            if len(cuts := self.within(text, start, start + window)):
                return int(cuts[0])
            start, window = start + window, min(window * 4, MAX_WINDOW)
        return None

    def before(self, text: Text, stop: int, floor: int = 0) -> int | None:
        """The last safe cut that is before `stop` and after `floor`."""
        window = FIRST_WINDOW
        while stop > floor + 1:
            if len(cuts := self.within(text, max(stop - window, floor + 1), stop)):
                return int(cuts[-1])
            stop, window = stop - window, min(window * 4, MAX_WINDOW)
        return None

    def divide(self, text: Text, max_size: int) -> Iterator[Span]:
        """Spans of at most `max_size`, or longer where there is no safe cut."""
        start = 0
        while len(text) - start > max_size:
            limit = start + max_size
            cut = self.before(text, limit + 1, start) or self.after(text, limit + 1)
            if cut is None:
                break
            yield start, cut
            start = cut + self.gap
        yield start, len(text)

    def isolate(self, text: Text, stretches: Iterable[Span]) -> Iterator[tuple[Span, bool]]:
        """Divide the text around some ascending stretches, each given by its first and last
        position. Flags the spans that hold one."""
        start = 0
        for first, last in stretches:
            if last < start:
                continue
            if (cut := self.before(text, first + 1, start)) is not None:
                yield (start, cut), False
                start = cut + self.gap
            if (cut := self.after(text, max(last, start) + 1)) is None:
                yield (start, len(text)), True
                return
            yield (start, cut), True
            start = cut + self.gap
        yield (start, len(text)), False

    def within(self, text: Text, start: int, stop: int) -> NDArray[np.intp]:
        """Every safe cut from `start` up to `stop`."""
        base = max(start - _CONTEXT_BYTES, 0)
        window = text[base : stop + _CONTEXT_BYTES]
        if isinstance(window, str):
            points, places = unicode.points_of(window), np.arange(len(window))
        else:
            points = unicode.points_of(str(window.data, "utf-8", "ignore"))
            places = np.flatnonzero(window & 0xC0 != 0x80)[: len(points)]
        positions = base + places[1:-1]
        safe = self._safe(points[:-2], points[1:-1], points[2:])
        return positions[safe & (positions >= start) & (positions < stop)]

    def _safe(self, x: Points, y: Points, z: Points) -> Flags:
        pairs = self._pairs[unicode.look_up(self._left, x), unicode.look_up(self._right, y)]
        return np.asarray(pairs & unicode.look_up(self._after_gap, z))
