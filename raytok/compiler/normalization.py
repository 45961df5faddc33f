"""What normalizers do to characters, learned by questioning the reference."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from raytok.compiler import unicode
from raytok.compiler.unicode import CODE_POINTS, CharacterSet, Points, points_of, set_of, text_of
from raytok.loading.reference import normalize, remove_matches

UNKNOWN = CODE_POINTS
"""In place of a character that cannot be told."""

_LOWEST_MARK, _HIGHEST_MARK = "\u0334", "\u0345"  # combining classes 1 and 240
# Every normalizer leaves this alone, none makes it, and nothing composes with it.
_DIVIDER = "\u2603"


@dataclass(frozen=True, eq=False)
class CharacterMap:
    """Turns character `changed[i]` into `images[starts[i]:starts[i + 1]]`, and keeps the rest."""

    changed: Points
    starts: NDArray[np.int64]
    images: Points

    def items(self) -> list[tuple[str, str]]:
        text = text_of(self.images)
        images = (text[start:stop] for start, stop in pairwise(self.starts.tolist()))
        return list(zip(text_of(self.changed), images, strict=True))

    def lasts(self) -> Points:
        """By code point, the last character that it turns into."""
        return self._by_point(self.starts[1:] - 1, np.diff(self.starts) > 0)

    def firsts(self, only_alone: bool = False) -> Points:
        lengths = np.diff(self.starts)
        return self._by_point(self.starts[:-1], lengths == 1 if only_alone else lengths > 0)

    def _by_point(self, places: NDArray[np.int64], known: NDArray[np.bool_]) -> Points:
        points = np.arange(CODE_POINTS, dtype=np.uint32)
        points[self.changed] = UNKNOWN
        points[self.changed[known]] = self.images[places[known]]
        return points


@cache
def character_map(kind: str, *arguments: bool) -> CharacterMap:
    """What a normalizer of the reference makes of each character alone."""
    asked = _assigned() if kind.startswith("NF") else unicode.telling_points()
    asked = asked[asked != ord(_DIVIDER)]
    text = text_of(np.column_stack([asked, np.full_like(asked, ord(_DIVIDER))]))
    answer = points_of(normalize(kind, text, *arguments))
    ends = np.flatnonzero(answer == ord(_DIVIDER))
    lengths = np.diff(ends, prepend=-1) - 1
    differs = (lengths != 1) | (answer[ends - 1] != asked)

    sizes = np.full(CODE_POINTS, -1, np.int32)
    sizes[asked[differs]] = lengths[differs]
    changed = np.flatnonzero(unicode.spread(sizes) >= 0).astype(np.uint32)  # dropped, if at all
    images = answer[np.repeat(differs, lengths + 1) & (answer != ord(_DIVIDER))]
    return CharacterMap(changed, np.r_[0, np.cumsum(sizes[changed], dtype=np.int64)], images)


@dataclass(frozen=True, eq=False)
class NormalForm:
    """Decompose each character, sort each run of marks by `order`, then perhaps compose."""

    decompositions: CharacterMap
    order: NDArray[np.uint8]
    """The rank of each character's combining class, if it does not decompose. A starter has 0."""
    compositions: Points
    """Rows of two characters and the one that they make."""
    replaced: CharacterSet
    """Characters that change even when they stand alone."""

    @property
    def combining(self) -> CharacterSet:
        """Characters that may compose with an earlier one."""
        return set_of(text_of(self.compositions[:, 1]))

    @property
    def opening(self) -> CharacterSet:
        """Characters that shield what is before them from what is after."""
        shields = (self.order == 0) & ~self.combining
        return np.asarray(shields[self.decompositions.firsts()])

    @property
    def inert(self) -> CharacterSet:
        """Text of only these is normal."""
        return self.opening & ~self.replaced


@cache
def normal_form(form: str) -> NormalForm:
    decompositions = character_map("NFKD" if "K" in form else "NFD")
    changed = text_of(decompositions.changed)
    if form.endswith("D"):
        return NormalForm(decompositions, _order(), np.empty((0, 3), np.uint32), set_of(changed))
    results = _normalize_each(form, list(changed))
    replaced = "".join(c for c, result in zip(changed, results, strict=True) if c != result)
    return NormalForm(decompositions, _order(), _compositions(), set_of(replaced))


@cache
def unstable_pairs(form: str) -> Points:
    """The pairs that NFC or NFKC changes, although it keeps each of their characters.

    With these, one can tell exactly whether a text is normal. It is unless a character is
    `replaced`, a mark follows one of higher order, or a character and the last starter before it
    are such a pair, with only marks of lower order between them.
    """
    data = normal_form(form)
    parts = {c: image for c, image in data.decompositions.items() if not data.replaced[ord(c)]}
    followers: defaultdict[str, set[str]] = defaultdict(set)
    for image in parts.values():
        followers[image[0]].update(image[1:])
    starts = {c: c for c in followers} | {c: image[0] for c, image in parts.items()}
    pairs = [c + follower for c, start in starts.items() for follower in sorted(followers[start])]
    results = _normalize_each("NFC", pairs)
    unstable = "".join(pair for pair, result in zip(pairs, results, strict=True) if pair != result)
    return points_of(unstable).reshape(-1, 2)


@cache
def _compositions() -> Points:
    """A character that NFC keeps is made from the last part of its decomposition and the rest."""
    characters, parts = zip(*character_map("NFD").items(), strict=True)
    wholes = _normalize_each("NFC", list(characters))
    rests = _normalize_each("NFC", [image[:-1] for image in parts])
    rows = zip(characters, parts, wholes, rests, strict=True)
    triples = "".join(rest + image[-1] + c for c, image, whole, rest in rows if whole == c)
    return points_of(triples).reshape(-1, 3)


@cache
def _order() -> NDArray[np.uint8]:
    """NFD sorts a run of marks by class, and never moves a mark past another character."""
    candidates = np.setdiff1d(_assigned(), character_map("NFD").changed, assume_unique=True)
    trials = np.tile(points_of(f"{_HIGHEST_MARK} {_LOWEST_MARK} "), (len(candidates), 1))
    trials[:, 1] = candidates
    results = points_of(normalize("NFD", text_of(trials))).reshape(trials.shape)
    ascending = normalize("NFD", text_of(candidates[(results != trials).any(axis=1)]))
    swapped = [b + a for a, b in pairwise(ascending)]
    rises = np.not_equal(np.array(swapped), np.array(_normalize_each("NFD", swapped)))
    order = np.zeros(CODE_POINTS, np.uint8)
    order[points_of(ascending)] = np.cumsum([1, *rises])
    return order


@cache
def _assigned() -> Points:
    """The reference's regex engine knows a later Unicode than its normal forms do."""
    characters = text_of(unicode.telling_points())
    return points_of(remove_matches(r"[\p{Cn}\p{Co}\p{Unified_Ideograph}]+", characters))


def _normalize_each(form: str, texts: list[str]) -> list[str]:
    return normalize(form, _DIVIDER.join(texts)).split(_DIVIDER)
