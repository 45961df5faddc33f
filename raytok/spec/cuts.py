"""Safe cuts: positions where encoding the two sides apart gives the ids of the whole.

Whether a cut is safe is decided from the character before it (x), the one after it (y) and the
next (z), so it stays safe whatever is later added to either side.
"""

from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from raytok.documents import Utf8
from raytok.spec import unicode
from raytok.spec.automaton import Flags, compile_regex
from raytok.spec.model import Model
from raytok.spec.pipeline import FindAdded, Normalize, Split, describe
from raytok.spec.reference import Reference
from raytok.spec.unicode import Points

Span = tuple[int, int]

FIRST_WINDOW_BYTES = 128
MAX_WINDOW_BYTES = 1 << 16
_CONTEXT_BYTES = 12  # a window's edge may cost three characters
_SPACE = ord(" ")


class Cuts:
    """Finds safe cuts in UTF-8 text. Raises `EngineError` for a tokenizer that it cannot read."""

    def __init__(self, reference: Reference) -> None:
        pipeline = describe(reference)
        self.gap = int(pipeline.prefix is not None and pipeline.prefix.segments == "all")
        """The bytes to leave out at a cut: the space that the right side will get back."""
        self._never_x, self._never_y, self._never_z = (unicode.set_of("") for _ in range(3))
        self._stages = []
        inner_pairs = {"\0\0"}  # never empty, which spares `_contains` a case

        for step in pipeline.steps:
            if isinstance(step, FindAdded):
                inner_pairs |= self._avoid_added_tokens(step)
            elif isinstance(step, Normalize):
                changeable = ~unicode.normal_form(step.form).inert
                for never in (self._never_x, self._never_y, self._never_z):
                    never |= changeable
            elif isinstance(step, Split):
                self._stages.append(_Stage(step))
        if pipeline.prefix:  # the right side would gain a space, unless it has one
            self._never_y |= ~unicode.set_of(" ")
        self._inner_pairs = _sorted_keys(unicode.points_of("".join(inner_pairs)).reshape(-1, 2))

        self._joinable = None
        if not pipeline.byte_level and not reference.ignores_merges:
            model = Model.of(reference)
            self._joinable = _sorted_keys(np.r_[[[0, 0]], model.joinable_pairs(pipeline.space)])
            # Characters with no token may be dropped, or fused into one unknown token.
            self._known = unicode.set_of("".join(t for t in model.vocabulary if len(t) == 1))
            self._known[_SPACE] = self._known[ord(pipeline.space)]

    def _avoid_added_tokens(self, step: FindAdded) -> set[str]:
        """Keep cuts away from what tokens strip or look at. Returns the pairs inside tokens."""
        pairs = set()
        for token in step.tokens:
            for text in (token.content, token.content.replace(step.space, " ")):
                self._never_x[ord(text[-1])] |= token.rstrip or token.single_word or bool(self.gap)
                self._never_y[ord(text[0])] |= token.single_word
                if self.gap and step.space == " ":  # found before the space comes back
                    self._never_y[ord(text[0])] = self._never_z[ord(text[0])] = True
            for x, y in pairwise(token.content):
                spellings = [{c, c.replace(step.space, " ")} for c in (x, y)]
                pairs |= {a + b for a in spellings[0] for b in spellings[1]}
        if any(token.lstrip or token.rstrip for token in step.tokens):
            self._never_x |= unicode.members(r"\s")
            self._never_z |= unicode.members(r"\s")
        return pairs

    def after(self, text: Utf8, start: int) -> int | None:
        """The first safe cut at or after byte `start`."""
        window = FIRST_WINDOW_BYTES
        while start < len(text):
            if len(cuts := self.within(text, start, start + window)):
                return int(cuts[0])
            start, window = start + window, min(window * 4, MAX_WINDOW_BYTES)
        return None

    def before(self, text: Utf8, stop: int, floor: int = 0) -> int | None:
        """The last safe cut that is before byte `stop` and after `floor`."""
        window = FIRST_WINDOW_BYTES
        while stop > floor + 1:
            if len(cuts := self.within(text, max(stop - window, floor + 1), stop)):
                return int(cuts[-1])
            stop, window = stop - window, min(window * 4, MAX_WINDOW_BYTES)
        return None

    def divide(self, text: Utf8, max_bytes: int) -> Iterator[Span]:
        """Spans of at most `max_bytes`, or longer where there is no safe cut."""
        start = 0
        while len(text) - start > max_bytes:
            limit = start + max_bytes
            cut = self.before(text, limit + 1, start) or self.after(text, limit + 1)
            if cut is None:
                break
            yield start, cut
            start = cut + self.gap
        yield start, len(text)

    def isolate(self, text: Utf8, stretches: Iterable[Span]) -> Iterator[tuple[Span, bool]]:
        """Divide the text around some ascending stretches. Flags the spans that hold one."""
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

    def within(self, text: Utf8, start: int, stop: int) -> NDArray[np.intp]:
        """Every safe cut from byte `start` up to `stop`."""
        base = max(start - _CONTEXT_BYTES, 0)
        window = text[base : stop + _CONTEXT_BYTES]
        points = unicode.points_of(str(window.data, "utf-8", "ignore"))
        positions = base + np.flatnonzero(window & 0xC0 != 0x80)[: len(points)][1:-1]
        safe = self._safe(points[:-2], points[1:-1], points[2:])
        return positions[safe & (positions >= start) & (positions < stop)]

    def _safe(self, x: Points, y: Points, z: Points) -> Flags:
        undecided = ~(self._never_x[x] | self._never_y[y] | self._never_z[z])
        undecided &= ~_contains(self._inner_pairs, x, y)
        # The first stage that always cuts here hides the cut from the stages after it. Those
        # before it must not mind the cut.
        safe = np.zeros_like(undecided)
        for stage in self._stages:
            a, b = stage.classes[x], stage.classes[y]
            undecided &= stage.indifferent[a, b]
            safe |= undecided & stage.cuts_before[b]
        if self._joinable is not None:
            safe |= undecided & self._known[x] & self._known[y] & ~_contains(self._joinable, x, y)
        return safe


class _Stage:
    def __init__(self, step: Split) -> None:
        automaton = compile_regex(step.pattern)
        self.classes = automaton.classes.copy()
        self.classes[_SPACE] = self.classes[ord(step.space)]
        self.cuts_before = automaton.opens_match & step.cut_before
        self.indifferent = automaton.cuttable_pairs & (not step.bytewise)


def _keys(x: NDArray[np.integer], y: NDArray[np.integer]) -> NDArray[np.int64]:
    return x.astype(np.int64) * unicode.CODE_POINTS + y


def _sorted_keys(pairs: NDArray[np.integer]) -> NDArray[np.int64]:
    return np.sort(_keys(pairs[:, 0], pairs[:, 1]))


def _contains(sorted_keys: NDArray[np.int64], x: Points, y: Points) -> Flags:
    keys = _keys(x, y)
    return np.asarray(sorted_keys.take(sorted_keys.searchsorted(keys), mode="clip") == keys)
