"""Sets of pairs of characters, and the operations that deriving safe cuts needs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import and_
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raytok.compiler.automaton import Flags
from raytok.compiler.unicode import CODE_POINTS, CharacterSet, Points
from raytok.errors import EngineError

MAX_CLASSES = 2048

# `Pairs.other_than` is exact among ASCII, the characters of `ByteLevel`, and `▁`.
_EXACT = np.r_[0:0x144, ord("▁")]


@dataclass(frozen=True, eq=False)
class Classes:
    """A class for each code point: `values[i]` from `starts[i]` on."""

    starts: NDArray[np.intp]
    values: NDArray[np.intp]

    @classmethod
    def of(cls, by_point: NDArray[Any]) -> Classes:
        starts = np.r_[0, np.flatnonzero(by_point[1:] != by_point[:-1]) + 1]
        return cls(starts, by_point[starts].astype(np.intp))

    def at(self, points: NDArray[np.integer]) -> NDArray[np.intp]:
        return self.values[self.starts.searchsorted(points, "right") - 1]

    def by_point(self) -> NDArray[np.uint16]:
        return np.repeat(self.values.astype(np.uint16), np.diff(self.starts, append=CODE_POINTS))

    def refine(self, other: Classes) -> tuple[Classes, NDArray[np.intp], NDArray[np.intp]]:
        """Classes that tell apart all that either does, and what each is in the two."""
        starts = np.union1d(self.starts, other.starts)
        both, values = np.unique(self.at(starts) << 16 | other.at(starts), return_inverse=True)
        if len(both) > MAX_CLASSES:
            raise EngineError(f"its steps tell more than {MAX_CLASSES} kinds of character apart")
        return Classes(starts, values), both >> 16, both & 0xFFFF


_ONE_CLASS = Classes(np.zeros(1, np.intp), np.zeros(1, np.intp))


@dataclass(frozen=True, eq=False)
class Pairs:
    """Holds (x, y) if `table` is set at the `left` class of x and the `right` class of y."""

    left: Classes
    right: Classes
    table: Flags

    @classmethod
    def of(cls, x: CharacterSet | None = None, y: CharacterSet | None = None) -> Pairs:
        """Every pair from two sets. None is every character."""
        left, right = (_ONE_CLASS if side is None else Classes.of(side) for side in (x, y))
        rows, columns = ([True] if side is None else [False, True] for side in (x, y))
        return _reduced(left, right, np.outer(rows, columns))

    @classmethod
    def by_class(cls, classes: NDArray[np.uint8], table: Flags) -> Pairs:
        runs = Classes.of(classes)
        return _reduced(runs, runs, table)

    @classmethod
    def other_than(cls, pairs: Points) -> Pairs:
        """None of these, and most others. Beyond a few hundred characters, it knows only what
        kinds of partner each one has: a space, a letter, other ASCII, or anything else."""
        is_letter = ((pairs | 0x20) - np.uint32(ord("a")) < 26) & (pairs < 0x80)
        is_space = (pairs == ord(" ")) | (pairs == ord("▁"))
        kinds = np.select([is_space, is_letter, pairs < 0x80], [1, 2, 4], 8).astype(np.uint16)
        sides = np.zeros((2, CODE_POINTS), np.uint16)
        for side, classes in enumerate(sides):
            np.bitwise_or.at(classes, pairs[:, side], kinds[:, 1 - side])
            classes[_EXACT] = 16 + np.arange(len(_EXACT))
        table = np.ones((16 + len(_EXACT),) * 2, bool)
        table[sides[0][pairs[:, 0]], sides[1][pairs[:, 1]]] = False
        return _reduced(Classes.of(sides[0]), Classes.of(sides[1]), table)

    def __bool__(self) -> bool:
        return bool(self.table.any())

    def __and__(self, other: Pairs) -> Pairs:
        return self._combine(other, np.logical_and)

    def __or__(self, other: Pairs) -> Pairs:
        return self._combine(other, np.logical_or)

    def holds(self, x: NDArray[np.integer], y: NDArray[np.integer]) -> Flags:
        return self.table[self.left.at(x), self.right.at(y)]

    def before(self, lasts: Sequence[Points], firsts: Sequence[Points]) -> Pairs:
        """The pairs that are sure to turn into one of these, if x turns into text that ends in
        one of `lasts[i][x]`, and y into text that starts with one of `firsts[i][y]`."""
        # A last row and column, for a character that is UNKNOWN.
        table = np.vstack([self.table, self.table.all(axis=0)])
        table = np.column_stack([table, table.all(axis=1)])
        lefts, rights = (
            [Classes.of(np.append(classes.by_point(), np.uint16(count))[image]) for image in images]
            for classes, count, images in zip(
                (self.left, self.right), self.table.shape, (lasts, firsts), strict=True
            )
        )
        return reduce(and_, (_reduced(left, right, table) for left in lefts for right in rights))

    def _combine(self, other: Pairs, operation: np.ufunc) -> Pairs:
        left, own_rows, other_rows = self.left.refine(other.left)
        right, own_columns, other_columns = self.right.refine(other.right)
        own, others = np.ix_(own_rows, own_columns), np.ix_(other_rows, other_columns)
        return _reduced(left, right, operation(self.table[own], other.table[others]))


NO_PAIRS = Pairs(_ONE_CLASS, _ONE_CLASS, np.zeros((1, 1), bool))


def _reduced(left: Classes, right: Classes, table: Flags) -> Pairs:
    """With no class that is unused, or like another."""
    table = table[:, (used := np.unique(right.values))]
    right = Classes(right.starts, used.searchsorted(right.values))
    left, table = _merge_rows(left, table)
    right, columns = _merge_rows(right, table.T)
    return Pairs(left, right, columns.T)


def _merge_rows(classes: Classes, table: Flags) -> tuple[Classes, Flags]:
    numbers: dict[bytes, int] = {}
    merged = np.zeros(len(table), np.intp)
    for row in np.unique(classes.values).tolist():
        merged[row] = numbers.setdefault(table[row].tobytes(), len(numbers))
    values = merged[classes.values]
    differs = np.r_[True, values[1:] != values[:-1]]
    rows = np.frombuffer(b"".join(numbers), bool).reshape(len(numbers), -1)
    return Classes(classes.starts[differs], values[differs]), rows
