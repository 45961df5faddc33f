"""SentencePiece's `Precompiled` normalizer: a trie of texts to replace, applied to graphemes.

A grapheme of under six bytes is replaced whole, by the value of the shortest key that it starts
with. In a longer one, each character is looked up alone.
"""

import struct
from dataclasses import dataclass
from functools import cache, lru_cache

import numpy as np
from numpy.typing import NDArray

from raytok.compiler import unicode
from raytok.compiler.normalization import UNKNOWN
from raytok.compiler.unicode import CODE_POINTS, CharacterSet, Points, points_of, text_of
from raytok.errors import EngineError
from raytok.loading.reference import normalize

# The trie is a darts-clone double array of 32-bit units.
_IS_VALUE = 1 << 31
_LABEL = _IS_VALUE | 0xFF
_HAS_VALUE = 1 << 8
_BLOCK_UNITS = 256

_ACCENT = 0x301


@dataclass(frozen=True, eq=False)
class Charsmap:
    units: NDArray[np.uint32]
    texts: bytes
    """A value is an offset in this, and its text ends at a zero."""
    values: NDArray[np.int64]
    """By code point, the value of the character alone, or -1."""
    starts_key: CharacterSet

    def ends(self) -> tuple[Points, Points, CharacterSet]:
        """By code point, the last and the first character that it turns into when alone, and
        whether that is the only one."""
        keys = np.flatnonzero(self.values >= 0)
        offsets, which = np.unique(self.values[keys], return_inverse=True)
        texts = [self.texts[at : self.texts.index(0, at)].decode() for at in offsets.tolist()]
        lasts, firsts = np.tile(np.arange(CODE_POINTS, dtype=np.uint32), (2, 1))
        for points, end in (lasts, -1), (firsts, 0):
            points[keys] = np.array([ord(text[end]) if text else UNKNOWN for text in texts])[which]
        alone = np.ones(CODE_POINTS, bool)
        alone[keys] = np.array([len(text) == 1 for text in texts], bool)[which]
        return lasts, firsts, alone


@lru_cache(2)
def read_charsmap(content: bytes) -> Charsmap:
    """Checks every step that a look-up can take, so that no engine has to."""
    (size,) = struct.unpack_from("<I", content)
    units, texts = np.frombuffer(content, "<u4", size // 4, 4), content[4 + size :] + b"\0"
    damaged = EngineError("its Precompiled normalizer is damaged")
    if not len(units) or size % (4 * _BLOCK_UNITS):
        raise damaged
    children = np.arange(len(units)) ^ (units >> 10 << ((units & 0x200) >> 6))
    is_node = (units & _IS_VALUE == 0) & (units & 0xFF != 0)
    if children[0] >= len(units) or (children[is_node] >= len(units)).any():
        raise damaged
    offsets = units[children[is_node & (units & _HAS_VALUE != 0)]] & _IS_VALUE - 1
    if (offsets >= len(texts)).any() or (np.frombuffer(texts, "u1")[offsets] >> 6 == 2).any():
        raise damaged

    # All characters walk down the trie together, a byte a turn.
    points = points_of(unicode.every_character())[1:]  # no key holds a zero
    utf8 = np.frombuffer(text_of(points).encode(), np.uint8)
    sizes = unicode.utf8_sizes(points)
    ends = np.cumsum(sizes, dtype=np.int64)
    at, nodes = ends - sizes, np.zeros(len(points), np.int64)
    values, starts_key = np.full(CODE_POINTS, -1), np.zeros(CODE_POINTS, bool)
    while len(points):
        nodes = children[nodes] ^ utf8[at]
        alive = units[nodes] & _LABEL == utf8[at]
        points, nodes, at, ends = (array[alive] for array in (points, nodes, at + 1, ends))
        found = units[nodes] & _HAS_VALUE != 0
        if (found & (at < ends)).any():
            raise EngineError("a key of its Precompiled normalizer is only part of a character")
        values[points[found]] = units[children[nodes[found]]] & _IS_VALUE - 1
        starts_key[points[at == ends]] = True
        points, nodes, at, ends = (array[at < ends] for array in (points, nodes, at, ends))
    return Charsmap(units, texts, values, starts_key)


@dataclass(frozen=True, eq=False)
class Graphemes:
    """The rules that hold short graphemes together. A carriage return also holds a line feed."""

    extends: CharacterSet
    """Joins the character before it."""
    prepends: CharacterSet
    """Joins the character after it."""
    controls: CharacterSet
    """Is never joined by either."""


@cache
def graphemes() -> Graphemes:
    """Learned from a normalizer that turns a grapheme which starts with `a` or an acute accent
    into nothing: if a probe's last character survives, it is part of another."""
    asked = unicode.telling_points()
    asked = asked[~np.isin(asked, points_of(f"a\n\r{chr(_ACCENT)}"))]
    extends = np.zeros(CODE_POINTS, bool)
    extends[asked[~_survives(asked, "a", "")]] = extends[_ACCENT] = True

    # Every character of these two kinds is a control, a format, a separator or a letter.
    asked = asked[(unicode.members(r"[\p{C}\p{Z}\p{Lo}]") & ~extends)[asked]]
    asked = asked[~unicode.members(r"[\p{Co}\p{Unified_Ideograph}]")[asked]]
    # A grapheme of two accents disappears whole, and takes the second with it.
    controls = unicode.set_of("\n\r")
    controls[asked[~_survives(asked, "", "\u0301\u0302")]] = True
    prepends = np.zeros(CODE_POINTS, bool)
    prepends[asked[_survives(asked, "", "a\u0302")]] = True
    return Graphemes(extends, prepends, unicode.spread(controls))


def _survives(points: Points, before: str, after: str) -> NDArray[np.bool_]:
    """Whether each probe keeps its last character."""
    probes = np.tile(points_of(f"{before} {after}\n"), (len(points), 1))
    probes[:, len(before)] = points
    answer = points_of(normalize("Precompiled", text_of(probes), _eraser()))
    return np.asarray(answer[np.flatnonzero(answer == ord("\n")) - 1] == probes[:, -2])


def _eraser() -> bytes:
    """A charsmap in which `a` and the acute accent are replaced by nothing."""
    units = np.full(4 * _BLOCK_UNITS, _IS_VALUE, "<u4")
    root, inner, leaf = _BLOCK_UNITS * np.arange(1, 4)
    lead, tail = chr(_ACCENT).encode()
    units[0] = root << 10
    for parent, label, child in (root, ord("a"), leaf), (root, lead, inner), (inner, tail, leaf):
        at = parent ^ label
        units[at] = (at ^ child) << 10 | _HAS_VALUE * (child == leaf) | label
    return struct.pack("<I", units.nbytes) + units.tobytes() + b"\0"
