"""Input that fits in memory is read once into one array, and piles are taken straight from that.

This takes the place of `scatter.py` in one process. On an idle machine it saves two fifths or more
of the time of a shuffled pack of Megatron files. It gains little where fresh memory is slow to get.
"""

from collections import Counter
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from raytok.cores import usable_memory
from raytok.data.rows import Offsets, Rows, offsets_of
from raytok.datasets.backlog import Task
from raytok.datasets.jobs.pack.order import Keys
from raytok.datasets.jobs.pack.sources import LOSSES, Placer, Source
from raytok.datasets.runner import Progress, Runner, run_all
from raytok.tokens import Ids

MAX_SHARE_OF_MEMORY = 0.25

_NO_PILE = -1
_Index = tuple[Offsets, Keys, Offsets]
"""The lengths, keys and piles of some documents."""


class Held(NamedTuple):
    """All of one pile, in place of its runs."""

    everything: Rows
    rows: Offsets
    """They are in the order of their keys."""
    offsets: Offsets

    @property
    def documents(self) -> int:
        return len(self.rows)

    @property
    def tokens(self) -> int:
        return int(self.offsets[-1])

    def read(self, tokens: int | None) -> Rows:
        """Returns all its documents, or enough of its first for so many tokens."""
        count = None if tokens is None else np.searchsorted(self.offsets, tokens)
        return self.everything.take(self.rows[:count])


def fits_in_memory(weight: int) -> bool:
    return 4 * weight <= MAX_SHARE_OF_MEMORY * usable_memory()


def hold(
    sources: list[Source], placer: Placer, runner: Runner, progress: Progress | None
) -> tuple[dict[int, list[Held]], dict[str, int]]:
    """Returns each pile, and what `overlong` has cost. The tasks must run in this process."""
    bounds = offsets_of([source.most_tokens for source in sources])
    ids, losses = np.empty(bounds[-1], np.int32), Counter(dict.fromkeys(LOSSES, 0))
    indices: dict[int, list[_Index]] = {}

    def read(_: object, number: int) -> Counter[str]:
        target, lost = ids[bounds[number] : bounds[number + 1]], Counter[str]()
        indices[number] = _fill(target, sources[number], placer, lost)
        return lost

    tasks = [
        Task(f"read-{n}", partial(read, number=n), 4 * s.weight) for n, s in enumerate(sources)
    ]
    run_all(runner, tasks, losses.update, progress)
    if not indices:
        return {}, dict(losses)
    ordered = (index for number in sorted(indices) for index in indices.pop(number))
    lengths, keys, piles = map(np.concatenate, zip(*ordered, strict=True))
    everything = Rows(ids, offsets_of(lengths))
    order = np.lexsort((keys, piles))
    numbers, starts = np.unique(piles[order], return_index=True)
    rows = (order[start:stop] for start, stop in pairwise([*starts, len(order)]))
    return {
        number: [Held(everything, each, offsets_of(lengths[each]))]
        for number, each in zip(numbers.tolist(), rows, strict=True)
        if number != _NO_PILE
    }, dict(losses)


def _fill(target: Ids, source: Source, placer: Placer, losses: Counter[str]) -> list[_Index]:
    """The room of the ids that are dropped becomes a document of no pile."""
    indices = []
    for placed in placer.read(source, losses):
        ids = placed.rows.ids
        target[: len(ids)], target = ids, target[len(ids) :]
        indices.append((np.diff(placed.rows.offsets), placed.keys, placed.piles))
    return [*indices, (np.array([len(target)]), np.zeros(1, np.uint64), np.array([_NO_PILE]))]
