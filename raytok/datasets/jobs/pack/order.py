"""Where each document goes. That follows from its number and the options, and from nothing else.

The documents are divided into piles, each small enough for a worker to sort and to pack into one
part. A pile is a range of keys, and a key is a document's place in the input or a hash of its
number. So the piles, one after the other, are all the documents in order or in a uniform shuffle.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from raytok.data.rows import Offsets
from raytok.datasets.options import PackOptions
from raytok.errors import DatasetError
from raytok.options import option

DOCUMENT_WEIGHT = 16
"""In ids: about what a document takes in memory besides its own."""
MIN_PILE_WEIGHT = 1 << 22
MAX_PILE_WEIGHT = 1 << 24
_ROWS_IN_A_PILE = 256
"""Best fit leaves about half a row of each pile empty."""

Keys = NDArray[np.uint64]


def scrambled(numbers: NDArray[np.integer], seed: int) -> Keys:
    """SplitMix64's output function. No two numbers get the same key."""
    keys = numbers.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    keys += np.uint64(xxhash.xxh3_64_intdigest(str(seed).encode()))
    keys = (keys ^ (keys >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> 27)) * np.uint64(0x94D049BB133111EB)
    return np.asarray(keys ^ (keys >> 31), np.uint64)


@dataclass(frozen=True)
class Order:
    seed: int | None
    documents: int
    weight: int
    pile_weight: int
    held_out: int
    """How many documents are for validation."""

    @classmethod
    def of(cls, options: PackOptions, documents: int, tokens: int) -> Self:
        held_out = max(round(documents * options.validation), 1) if options.validation else 0
        if held_out and held_out >= documents:
            raise DatasetError(
                f"{option('validation')} would take all of the {documents} documents"
            )
        pile = min(max(_ROWS_IN_A_PILE * options.length, MIN_PILE_WEIGHT), MAX_PILE_WEIGHT)
        return cls(options.shuffle, documents, tokens + DOCUMENT_WEIGHT * documents, pile, held_out)

    @property
    def pile_counts(self) -> tuple[int, int]:
        """For training, and for validation. Those are numbered after these."""
        validation = -(-self.weight * self.held_out // max(self.documents, 1))
        return -(-(self.weight - validation) // self.pile_weight), -(
            -validation // self.pile_weight
        )

    def place(self, numbers: Offsets, positions: Offsets) -> tuple[Keys, Offsets]:
        """The keys and the piles of consecutive documents, with so much weight before each."""
        if self.seed is None:
            keys, fractions = positions.astype(np.uint64), positions / self.weight
        else:
            keys = scrambled(numbers, self.seed)
            fractions = (keys >> 11) / (1 << 53)
        training, validation = self.pile_counts
        is_held_out = self._are_held_out(numbers)
        counts = np.where(is_held_out, validation, training)
        piles = np.minimum((fractions * counts).astype(np.int64), counts - 1)
        return keys, piles + training * is_held_out

    def _are_held_out(self, numbers: Offsets) -> NDArray[np.bool_]:
        """One at random from each of `held_out` equal stretches, so the share is exact."""
        if not self.held_out or not len(numbers):
            return np.zeros(len(numbers), bool)
        stride = self.documents / self.held_out
        first, last = int(numbers[0] / stride), int(numbers[-1] / stride)
        stretches = np.arange(max(first - 1, 0), min(last + 2, self.held_out))
        starts, stops = ((each * stride).astype(np.int64) for each in (stretches, stretches + 1))
        draws = scrambled(stretches, ~(self.seed or 0)) >> 1
        return np.isin(numbers, starts + draws.astype(np.int64) % (stops - starts))
