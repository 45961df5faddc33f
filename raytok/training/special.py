"""Counts the special tokens inside documents, at a small share of the cost of encoding them."""

from functools import lru_cache
from itertools import pairwise

import numpy as np

from raytok.data.rows import Offsets, Rows
from raytok.engines.options import EncodeOptions
from raytok.loading.reference import Reference


def special_ids(reference: Reference) -> frozenset[int]:
    return frozenset(token["id"] for token in reference.layout["added_tokens"] if token["special"])


def count_inside(
    rows: Rows, frame: EncodeOptions, token_ids: frozenset[int], id_limit: int
) -> Offsets:
    """Counts those ids in each row, between the ones that `frame` has put around it.

    They lie at the ends of most vocabularies. So a row's lowest and highest id, which are quick to
    find, rule out nearly every row.
    """
    counts = np.zeros(len(rows), np.int64)
    starts, stops = rows.offsets[:-1] + len(frame.before), rows.offsets[1:] - len(frame.after)
    filled = np.flatnonzero(starts < stops)
    if not (len(filled) and token_ids):
        return counts
    # `reduceat` goes from each bound to the next, and from the last to the end.
    ids, bounds = rows.ids[: stops[filled[-1]]], np.stack([starts, stops], 1)[filled].ravel()[:-1]
    low, high = _widest_gap(token_ids, id_limit)
    are_suspect = np.zeros(len(filled), bool)
    if low >= 0:
        are_suspect |= np.minimum.reduceat(ids, bounds)[::2] <= low
    if high < id_limit:
        are_suspect |= np.maximum.reduceat(ids, bounds)[::2] >= high
    suspects = filled[are_suspect]
    if len(suspects):
        found = rows.take(suspects)
        places = np.flatnonzero(np.isin(found.ids, list(token_ids)))
        firsts = places.searchsorted(found.offsets[:-1] + len(frame.before))
        counts[suspects] = places.searchsorted(found.offsets[1:] - len(frame.after)) - firsts
    return counts


@lru_cache(16)
def _widest_gap(token_ids: frozenset[int], id_limit: int) -> tuple[int, int]:
    return max(pairwise([-1, *sorted(token_ids), id_limit]), key=lambda gap: gap[1] - gap[0])
