"""Lays documents into rows. Each gives the rows, and the lengths of the sequences in each."""

from bisect import bisect_left, insort
from collections import defaultdict

import numpy as np

from raytok.data.rows import Offsets, Rows, offsets_of
from raytok.datasets.jobs.pack.order import scrambled


def concat(documents: Rows, length: int, start: int, stop: int) -> tuple[Rows, Rows]:
    """The ids from `start` to `stop`, cut every `length` whatever document that falls in."""
    bounds = np.append(np.arange(start, stop, length), stop)
    inside = documents.offsets[(documents.offsets > start) & (documents.offsets < stop)]
    cuts = np.union1d(bounds, inside)
    lengths = Rows(np.diff(cuts).astype(np.int32), np.searchsorted(cuts, bounds))
    return Rows(documents.ids[start:stop], bounds - start), lengths


def best_fit(documents: Rows, length: int, seed: int | None) -> tuple[Rows, Rows]:
    """Only a document that is longer than a row is cut."""
    sequences = _cut(documents, length)
    lengths = np.diff(sequences.offsets)
    rows = _assign_rows(lengths, length)
    # Rows were begun from the longest sequence down, which a trainer must not see.
    if seed is None:
        ranks = np.unique(rows, return_index=True)[1]
    else:
        ranks = np.argsort(scrambled(np.arange(rows.max(initial=-1) + 1), seed))
    order = np.argsort(ranks[rows], kind="stable")
    counts = np.unique(ranks[rows], return_counts=True)[1]
    return sequences.take(order).join(counts), Rows(
        lengths[order].astype(np.int32), offsets_of(counts)
    )


def _cut(documents: Rows, length: int) -> Rows:
    """Empty documents vanish."""
    counts = -(-np.diff(documents.offsets) // length)
    within = np.arange(counts.sum()) - np.repeat(offsets_of(counts)[:-1], counts)
    starts = np.repeat(documents.offsets[:-1], counts) + within * length
    return Rows(documents.ids, np.append(starts, len(documents.ids)))


def _assign_rows(lengths: Offsets, length: int) -> Offsets:
    """Best fit decreasing: each sequence, the longest first, goes to the fullest row it fits."""
    order = np.argsort(-lengths, kind="stable")
    rooms: list[int] = []
    rows_by_room: defaultdict[int, list[int]] = defaultdict(list)
    assigned, begun = [], 0
    for size in lengths[order].tolist():
        if (at := bisect_left(rooms, size)) == len(rooms):
            row, room, begun = begun, length, begun + 1
        else:
            row = rows_by_room[room := rooms[at]].pop()
            if not rows_by_room[room]:
                del rooms[at]
        if room := room - size:
            if not rows_by_room[room]:
                insort(rooms, room)
            rows_by_room[room].append(row)
        assigned.append(row)
    rows = np.empty(len(lengths), np.int64)
    rows[order] = assigned
    return rows
