"""Sets of characters, learned by questioning the reference.

`unicodedata` and `regex` follow other Unicode versions, and differ from it on thousands of
code points.
"""

import re
from functools import cache, lru_cache
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from raytok.cache import Tables
from raytok.loading.reference import pre_tokenize, remove_matches

CODE_POINTS = 0x110000

Points = NDArray[np.uint32]
CharacterSet = NDArray[np.bool_]
"""A flag for each code point."""

ByPoint = TypeVar("ByPoint", bound=NDArray[Any])

# Sets that no regex names, because `tokenizers` takes them from Rust and not from its regex
# engine. Each is what a pre-tokenizer keeps in one piece with the sample character.
DIGIT, PUNCTUATION, WORD, NOT_WORD = "<digit>", "<punctuation>", "<word>", "<not word>"
_GROUPED_BY = {
    DIGIT: ("Digits", {}, "1"),
    PUNCTUATION: ("Punctuation", {"behavior": "contiguous"}, "."),
    WORD: ("Whitespace", {}, "a"),
    NOT_WORD: ("Whitespace", {}, "."),
}

MAX_REMEMBERED_SETS = 128
BLOCK_POINTS = 256
_BLOCKS = 1 << 13  # enough for whatever four bytes spell, be it UTF-8 or not

_SURROGATES = slice(0xD800, 0xE000)
_LITERAL = re.compile(r"\\x\{([0-9a-f]+)\}|([0-9A-Za-z '])")

# Unicode assigns nothing in planes 4 to 13, and planes 15 and 16 are private. No table tells the
# code points of such a plane apart, but for its last two, so only its ends need be asked about.
_PLANE_POINTS = 1 << 16
_UNIFORM_STRETCHES = [
    slice(plane * _PLANE_POINTS + 16, (plane + 1) * _PLANE_POINTS - 16)
    for plane in (*range(4, 14), 15, 16)
]


def points_of(text: str) -> Points:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)


def text_of(points: NDArray[np.integer]) -> str:
    return points.astype(np.uint32).tobytes().decode("utf-32-le")


def set_of(characters: str) -> CharacterSet:
    flags = np.zeros(CODE_POINTS, bool)
    flags[points_of(characters)] = True
    return flags


def utf8_sizes(points: NDArray[np.integer]) -> NDArray[np.uint8]:
    return np.uint8(1) + (points >= 0x80) + (points >= 0x800) + (points >= 0x10000)


def lead_bytes(points: NDArray[np.integer]) -> NDArray[np.integer]:
    sizes = utf8_sizes(points)
    return np.asarray(np.array([0, 0, 0xC0, 0xE0, 0xF0])[sizes] | points >> 6 * (sizes - 1))


@cache
def every_character() -> str:
    return text_of(np.delete(np.arange(CODE_POINTS), _SURROGATES))


@cache
def telling_points() -> Points:
    """What to ask about to learn a Unicode property. `spread` then fills in the rest."""
    skipped = np.r_[(_SURROGATES, *_UNIFORM_STRETCHES)]
    return np.delete(np.arange(CODE_POINTS, dtype=np.uint32), skipped)


def spread(values: ByPoint) -> ByPoint:
    for stretch in _UNIFORM_STRETCHES:
        values[stretch] = values[stretch.start - 1]
    return values


def members(atom: str) -> CharacterSet:
    """The characters that match `atom`: a regex for one character, or one of the sets above."""
    if literal := _LITERAL.fullmatch(atom):
        return set_of(literal[2] or chr(int(literal[1], 16)))
    return np.unpackbits(_packed_members(atom)).view(bool)


def whitespace() -> CharacterSet:
    return members(r"\s")


@lru_cache(MAX_REMEMBERED_SETS)
def _packed_members(atom: str) -> NDArray[np.uint8]:
    if atom not in _GROUPED_BY:
        # Bounded, as the regex engine keeps a stack entry for each repeat.
        others = set_of(remove_matches(f"(?:{atom}){{1,1000}}", every_character()))
        others[_SURROGATES] = True
        return np.packbits(~others)
    kind, options, sample = _GROUPED_BY[atom]
    runs = pre_tokenize(kind, text_of(telling_points()), **options)
    grouped = (run for run in runs if len(pre_tokenize(kind, sample + run[0], **options)) == 1)
    return np.packbits(spread(set_of("".join(grouped))))


def point_table(values: NDArray[Any], beyond: int = 0) -> Tables:
    """A value for each code point, with equal blocks stored once. Past the last is `beyond`."""
    blocks = np.append(values, np.full(BLOCK_POINTS, beyond, values.dtype))
    numbers: dict[bytes, int] = {}
    index = [
        numbers.setdefault(b.tobytes(), len(numbers)) for b in blocks.reshape(-1, BLOCK_POINTS)
    ]
    return {
        "index": np.array(index + index[-1:] * (_BLOCKS - len(index)), np.uint16),
        "blocks": np.frombuffer(b"".join(numbers), values.dtype).reshape(-1, BLOCK_POINTS),
    }


def look_up(table: Tables, points: Points) -> NDArray[Any]:
    """In a `point_table`."""
    return table["blocks"][table["index"][points // BLOCK_POINTS], points % BLOCK_POINTS]
