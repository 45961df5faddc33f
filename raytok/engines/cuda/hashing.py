"""Builds the hash tables that `kernels/hash.cuh` reads."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from raytok.data.rows import offsets_of
from raytok.engines.cuda.layout import ID_BITS, INLINE_KEY_BYTES, RANK_BITS

Words = NDArray[np.uint32]


def pair_table(pairs: Any, values: Any = 0) -> NDArray[np.uint64]:
    """From distinct pairs of numbers to values. With no values, a set."""
    left, right = np.reshape(pairs, (-1, 2)).astype(np.uint32).T
    slots, size = _place(_mix(_mix(np.zeros_like(left), left), right))
    table = np.full(size, np.iinfo(np.uint64).max)
    keys = left.astype(np.uint64) << ID_BITS | right
    table[slots] = keys << RANK_BITS | np.asarray(values, np.uint64)
    return table


def piece_table(ids_by_piece: dict[bytes, int]) -> tuple[Words, Words]:
    """The entries, four words each, and the words of the keys that are too long for them."""
    lengths = np.array([len(piece) for piece in ids_by_piece], np.uint32)
    word_counts = (np.maximum(lengths, INLINE_KEY_BYTES) + 3) // 4
    padded = zip(ids_by_piece, (word_counts * 4).tolist(), strict=True)
    words = np.frombuffer(b"".join(piece.ljust(size, b"\0") for piece, size in padded), np.uint32)
    starts = offsets_of(word_counts)[:-1]

    hashes = lengths.copy()
    for index in range(word_counts.max(initial=0)):
        longer = np.flatnonzero(word_counts > index)
        hashes[longer] = _mix(hashes[longer], words[starts[longer] + index])

    is_long = lengths > INLINE_KEY_BYTES
    third = np.where(is_long, offsets_of(word_counts * is_long)[:-1], words[starts + 2])
    last = lengths << ID_BITS | np.array(list(ids_by_piece.values()), np.uint32)
    slots, size = _place(hashes)
    table = np.zeros((size, 4), np.uint32)
    table[slots] = np.column_stack([words[starts], words[starts + 1], third, last])
    return table.reshape(-1), words[np.repeat(is_long, word_counts)]


def _mix(hashes: Words, words: Words) -> Words:
    mixed = (hashes ^ words) * np.uint32(0x9E3779B1)
    return np.asarray(mixed ^ mixed >> 15)


def _place(hashes: Words) -> tuple[NDArray[np.intp], int]:
    """A slot for each key by linear probing, and the table's size.

    Where keys want one slot, the earliest gets it: early tokens and merges are the common ones.
    """
    size = 1 << (2 * len(hashes)).bit_length()
    slots = hashes.astype(np.intp) % size
    taken = np.zeros(size, bool)
    pending = np.arange(len(hashes))
    while len(pending):
        wanted, first = np.unique(slots[pending], return_index=True)
        pending = np.delete(pending, first[~taken[wanted]])
        taken[wanted] = True
        slots[pending] = (slots[pending] + 1) % size
    return slots, size
