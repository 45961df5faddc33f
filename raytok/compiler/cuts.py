"""Safe cuts: positions where encoding the two sides apart gives the ids of the whole.

Whether a cut is safe is decided from the character before it (x), the one after it (y) and the
next (z), so it stays safe whatever is later added to either side.
"""

import re
import string
from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from raytok.cache import Tables
from raytok.compiler import unicode
from raytok.compiler.automaton import Flags, compile_regex
from raytok.compiler.model import Model
from raytok.compiler.pipeline import FindAdded, Normalize, Split, describe
from raytok.compiler.unicode import Points
from raytok.documents import Utf8
from raytok.spec.reference import Reference

Span = tuple[int, int]
Text = str | Utf8
"""Positions count characters in the first, and bytes in the second."""

LOOKAHEAD = 2
"""How many characters after a cut it depends on."""

FIRST_WINDOW = 128
MAX_WINDOW = 1 << 16
_CONTEXT_BYTES = 12  # a window's edge may cost three characters
_SPACE = ord(" ")
_NOT_X, _NOT_Y, _NOT_Z, _NO_TOKEN = 1, 2, 4, 8


def compile_cuts(reference: Reference) -> Tables:
    """The tables of `Cuts`, or an `EngineError` for a tokenizer whose pipeline is not known."""
    pipeline = describe(reference)
    gap = pipeline.prefix is not None and pipeline.prefix.segments == "all"
    bans = np.zeros(unicode.CODE_POINTS, np.uint8)
    tables: Tables = {"gap": np.array(gap), "bans": bans}
    inner_pairs: set[str] = set()
    for index, step in enumerate(pipeline.steps):
        if isinstance(step, FindAdded):
            _ban_around_tokens(step, gap, bans)
            inner_pairs |= _pairs_inside_tokens(step)
        elif isinstance(step, Normalize):
            bans[~unicode.normal_form(step.form).inert] |= _NOT_X | _NOT_Y | _NOT_Z
        elif isinstance(step, Split):
            automaton = compile_regex(step.pattern)
            classes = tables[f"classes {index}"] = automaton.classes.copy()
            classes[_SPACE] = classes[ord(step.space)]
            tables[f"indifferent {index}"] = automaton.cuttable_pairs & (not step.bytewise)
            tables[f"cuts before {index}"] = automaton.opens_match & step.cut_before
    if pipeline.prefix:  # the right side would gain a space, unless it has one
        bans[~unicode.set_of(" ")] |= _NOT_Y
    tables["inner pairs"] = _sorted_keys(unicode.points_of("".join(inner_pairs)))

    if not pipeline.byte_level and not reference.ignores_merges:
        model = Model.of(reference)
        tables["joinable"] = _sorted_keys(model.joinable_pairs(pipeline.space))
        if not model.byte_fallback:  # such characters are dropped, or fused into one token
            known = unicode.set_of("".join(token for token in model.vocabulary if len(token) == 1))
            known[_SPACE] = known[ord(pipeline.space)]
            bans[~known] |= _NO_TOKEN
    return tables


def _ban_around_tokens(step: FindAdded, gap: bool, bans: NDArray[np.uint8]) -> None:
    """Keep cuts away from what added tokens strip or look at."""
    for token in step.tokens:
        for text in (token.content, token.content.replace(step.space, " ")):
            if token.rstrip or token.single_word or gap:
                bans[ord(text[-1])] |= _NOT_X
            if token.single_word:
                bans[ord(text[0])] |= _NOT_Y
            if gap and step.space == " ":  # it would be found before the space comes back
                bans[ord(text[0])] |= _NOT_Y | _NOT_Z
    if any(token.lstrip or token.rstrip for token in step.tokens):
        bans[unicode.members(r"\s")] |= _NOT_X | _NOT_Z


def _pairs_inside_tokens(step: FindAdded) -> set[str]:
    pairs = {pair for token in step.tokens for pair in pairwise(token.content)}
    spellings = {step.space: step.space + " "}
    return {a + b for x, y in pairs for a in spellings.get(x, x) for b in spellings.get(y, y)}


class Cuts:
    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        self._stages = [name.split()[-1] for name in tables if name.startswith("classes")]
        self.gap = int(tables["gap"])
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
        tables, bans = self._tables, self._tables["bans"]
        possible = (bans[x] & _NOT_X | bans[y] & _NOT_Y | bans[z] & _NOT_Z) == 0
        possible &= ~_contains(tables["inner pairs"], x, y)
        # The first split that always cuts here hides the cut from those after it. Those before
        # it must not mind the cut.
        safe: Flags = np.zeros_like(possible)
        for stage in self._stages:
            a, b = (tables[f"classes {stage}"][points] for points in (x, y))
            possible &= tables[f"indifferent {stage}"][a, b]
            safe |= possible & tables[f"cuts before {stage}"][b]
        if "joinable" in tables:
            possible &= (bans[x] | bans[y]) & _NO_TOKEN == 0
            safe |= possible & ~_contains(tables["joinable"], x, y)
        return safe


def _keys(x: Points, y: Points) -> NDArray[np.int64]:
    return x.astype(np.int64) * unicode.CODE_POINTS + y


def _sorted_keys(pairs: Points) -> NDArray[np.int64]:
    """Ends in a key above all others, so that a search always lands on one."""
    return np.append(np.sort(_keys(*pairs.reshape(-1, 2).T)), unicode.CODE_POINTS**2)


def _contains(sorted_keys: NDArray[np.int64], x: Points, y: Points) -> Flags:
    keys = _keys(x, y)
    return np.asarray(sorted_keys[sorted_keys.searchsorted(keys)] == keys)
