"""Sets of characters and normalisation data, learned by questioning the reference.

`unicodedata` and `regex` follow other Unicode versions, and differ from it on thousands of
code points.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from raytok.spec.reference import pre_tokenize, remove_matches, unicode_normalize

CODE_POINTS = 0x110000

Points = NDArray[np.uint32]
CharacterSet = NDArray[np.bool_]
"""A flag for each code point."""

# Sets that no regex names, because `tokenizers` takes them from Rust and not from its regex
# engine. Each is what a pre-tokenizer keeps in one piece with the sample character.
DIGIT, PUNCTUATION, WORD, NOT_WORD = "<digit>", "<punctuation>", "<word>", "<not word>"
_GROUPED_BY = {
    DIGIT: ("Digits", {}, "1"),
    PUNCTUATION: ("Punctuation", {"behavior": "contiguous"}, "."),
    WORD: ("Whitespace", {}, "a"),
    NOT_WORD: ("Whitespace", {}, "."),
}

_SURROGATES = slice(0xD800, 0xE000)
_LOWEST_MARK, _HIGHEST_MARK = "\u0334", "\u0345"  # combining classes 1 and 240


def points_of(text: str) -> Points:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)


def text_of(points: NDArray[np.integer]) -> str:
    return points.astype(np.uint32).tobytes().decode("utf-32-le")


def set_of(characters: str) -> CharacterSet:
    flags = np.zeros(CODE_POINTS, bool)
    flags[points_of(characters)] = True
    return flags


@cache
def every_character() -> str:
    return text_of(np.delete(np.arange(CODE_POINTS), _SURROGATES))


def members(atom: str) -> CharacterSet:
    """The characters that match `atom`: a regex for one character, or one of the sets above."""
    return np.unpackbits(_packed_members(atom)).view(bool)


@cache
def _packed_members(atom: str) -> NDArray[np.uint8]:
    if atom not in _GROUPED_BY:
        # Bounded, as the regex engine keeps a stack entry for each repeat.
        others = set_of(remove_matches(f"(?:{atom}){{1,1000}}", every_character()))
        others[_SURROGATES] = True
        return np.packbits(~others)
    kind, options, sample = _GROUPED_BY[atom]
    runs = pre_tokenize(kind, every_character(), **options)
    grouped = (run for run in runs if len(pre_tokenize(kind, sample + run[0], **options)) == 1)
    return np.packbits(set_of("".join(grouped)))


@dataclass(frozen=True, eq=False)
class NormalForm:
    """Enough to tell exactly whether NFC or NFKC leaves a text as it is.

    It does unless a character is `replaced`, a mark follows one of higher `order`, or a
    `combining` character and the last character of order 0 before it are an `unstable_pair`
    with only marks of lower order between them.
    """

    replaced: CharacterSet
    order: NDArray[np.uint8]
    """The rank of each character's combining class."""
    combining: CharacterSet
    unstable_pairs: NDArray[np.uint32]

    @property
    def inert(self) -> CharacterSet:
        """Characters that stay, and shield what is before them from what is after."""
        return np.asarray(~self.replaced & ~self.combining & (self.order == 0))


@cache
def normal_form(form: str) -> NormalForm:
    characters = list(remove_matches(r"[\p{Cn}\p{Co}\n]+", every_character()))
    normal = _normalize_each(form, characters)
    replaced = "".join(c for c, result in zip(characters, normal, strict=True) if c != result)
    stable = [c for c, result in zip(characters, normal, strict=True) if c == result]
    parts = dict(zip(stable, _normalize_each("NFD", stable), strict=True))

    followers: defaultdict[str, set[str]] = defaultdict(set)
    for decomposition in parts.values():
        followers[decomposition[0]].update(decomposition[1:])
    pairs = [c + follower for c in stable for follower in sorted(followers.get(parts[c][0], ()))]
    results = _normalize_each("NFC", pairs)
    unstable = "".join(pair for pair, result in zip(pairs, results, strict=True) if pair != result)
    return NormalForm(
        replaced=set_of(replaced),
        order=_combining_order([c for c in stable if parts[c] == c]),
        combining=set_of(unstable[1::2]),
        unstable_pairs=points_of(unstable).reshape(-1, 2),
    )


def _combining_order(characters: list[str]) -> NDArray[np.uint8]:
    """NFD sorts a run of marks by class, and never moves a mark past another character."""
    trials = [_HIGHEST_MARK + c + _LOWEST_MARK for c in characters]
    results = _normalize_each("NFD", trials)
    marks = "".join(t[1] for t, result in zip(trials, results, strict=True) if t != result)
    ascending = unicode_normalize("NFD", marks)
    swapped = [b + a for a, b in pairwise(ascending)]
    rises = np.not_equal(np.array(swapped), np.array(_normalize_each("NFD", swapped)))
    order = np.zeros(CODE_POINTS, np.uint8)
    order[points_of(ascending)] = np.cumsum([1, *rises])
    return order


def _normalize_each(form: str, texts: list[str]) -> list[str]:
    return unicode_normalize(form, "\n".join(texts)).split("\n")
