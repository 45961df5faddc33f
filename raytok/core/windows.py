"""Which ids of a text, or of each text of a pair, go into each row. This sees only lengths."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from raytok.cores import usable_memory
from raytok.data.rows import Offsets, Side, offsets_of
from raytok.errors import InputError

STRATEGIES = ("longest_first", "only_first", "only_second")

BYTES_PER_ID = 32
"""The three arrays that are returned, and the index that gathers them."""
_SURE_TO_FIT = 1 << 22


class Truncation(NamedTuple):
    room: int
    """For the texts' own ids."""
    strategy: str
    side: Side
    stride: int | None
    """How many ids each window shares with the last. None keeps only the first window."""


class Windows(NamedTuple):
    """One text's part of each row."""

    starts: Offsets
    """Among its own ids."""
    lengths: Offsets
    are_later: Offsets
    """Not 0 unless it is the text's first window."""


def find_windows(
    lengths: Sequence[Offsets], truncation: Truncation | None, order: Sequence[int]
) -> tuple[Offsets, list[Windows]]:
    """The item of each row, and the windows of each text. `order` is theirs in the template."""
    items = np.arange(len(lengths[0]))
    if truncation is None:
        return items, [Windows(0 * items, each, 0 * items) for each in lengths]
    kept = _kept(lengths, truncation)
    numbers, stride = [0 * items] * len(lengths), truncation.stride
    if stride is not None:
        counts = [_count(*each, stride) for each in zip(lengths, kept, strict=True)]
        check_size(np.prod(counts, axis=0, dtype=float) @ (1 + np.sum(kept, axis=0)))
        items, numbers = _combine([counts[text] for text in order])
        numbers = [numbers[text] for text in order]
    windows = []
    for whole, most, number in zip(lengths, kept, numbers, strict=True):
        passed = number * (most[items] - (stride or 0))
        length = np.minimum(most[items], whole[items] - passed)
        start = passed if truncation.side == "right" else whole[items] - passed - length
        windows.append(Windows(start, length, number))
    return items, windows


def check_size(ids: float) -> None:
    """Windows and padding can make far more than they are given."""
    if ids > _SURE_TO_FIT and ids * BYTES_PER_ID > usable_memory():
        raise InputError(
            f"the rows would have {ids:,.0f} ids, which is more than memory holds; "
            "give fewer texts at a time, less padding or a shorter stride"
        )


def _kept(lengths: Sequence[Offsets], truncation: Truncation) -> list[Offsets]:
    room = truncation.room
    if len(lengths) == 1 or room == 0:
        return [np.minimum(each, room) for each in lengths]
    first, second = lengths
    if truncation.strategy == "longest_first":
        shorter = np.minimum(np.minimum(first, second), room // 2)
        longer = np.minimum(np.maximum(first, second), room - shorter)
        kept = np.where(first > second, longer, shorter)
        return [kept, shorter + longer - kept]
    way = 1 if truncation.strategy == "only_first" else -1
    cut, spared = lengths[::way]
    for item in np.flatnonzero((spared >= room) & (cut + spared > room))[:1]:
        raise InputError(
            f"item {item}: truncation is {truncation.strategy!r}, but the other text alone fills "
            f"the {room} ids that max_length leaves; use 'longest_first'"
        )
    return [np.minimum(cut, room - spared), spared][::way]


def _count(whole: Offsets, kept: Offsets, stride: int) -> Offsets:
    for item in np.flatnonzero((whole > kept) & (kept <= stride))[:1]:
        raise InputError(
            f"item {item}: beside its pair, a text has a window of {kept[item]} ids, "
            f"and the stride of {stride} must be less"
        )
    return np.asarray(1 - (kept - whole) // np.maximum(kept - stride, 1))


def _combine(counts: list[Offsets]) -> tuple[Offsets, list[Offsets]]:
    """Every window of one text with every window of the other. In the reference's order, the first
    text's first window comes first with the second's first, and last with all the second's others:
    00 10 11 12 20 21 22 01 02."""
    totals = np.prod(counts, axis=0)
    items = np.repeat(np.arange(len(totals)), totals)
    ranks = np.arange(len(items)) - offsets_of(totals)[items]
    if len(counts) == 1:
        return items, [ranks]
    outer, inner = np.divmod(ranks - 1, counts[1][items])
    outer = (outer + 1) % counts[0][items]
    return items, [outer, (inner + (outer == 0)) % counts[1][items]]
