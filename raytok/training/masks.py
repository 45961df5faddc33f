"""Finds the tokens that overlap the learned stretches of some texts."""

from collections.abc import Callable, Sequence
from itertools import accumulate, chain, pairwise

import numpy as np
from numpy.typing import NDArray

from raytok.data.documents import Documents
from raytok.data.rows import Offsets, Rows, offsets_of
from raytok.engines.decoding import Decoder
from raytok.engines.options import Span


def learned_tokens(
    decoder: Decoder,
    texts: Documents,
    rows: Rows,
    spans: Sequence[list[Span]],
    offsets_in: Callable[[int], NDArray[np.int64]],
) -> NDArray[np.bool_]:
    """A flag for each id. `spans` count characters, and so does `offsets_in` a row, which is slow.

    Where a row's tokens spell its text, their sizes say where each one is. A normalizer, or a
    space that the tokenizer adds, can keep them from that.
    """
    firsts, stops = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
    is_spelled = np.zeros(len(rows), bool)
    if (sizes := decoder.sizes(rows.ids)) is not None:
        bounds = offsets_of(sizes)
        starts = bounds[rows.offsets]
        is_spelled = (np.diff(starts) == texts.sizes) & _equal(
            decoder.decode_rows(rows, False), texts
        )
        chosen = np.flatnonzero(is_spelled).tolist()
        in_bytes = [_in_bytes(texts.strings[row], spans[row]) for row in chosen]
        places = np.fromiter(chain.from_iterable(in_bytes), np.int64)
        places += np.repeat(starts[chosen], list(map(len, in_bytes)))
        places = places.reshape(-1, 2)
        places = places[places[:, 0] < places[:, 1]]
        firsts.append(np.searchsorted(bounds, places[:, 0], "right") - 1)
        stops.append(np.searchsorted(bounds, places[:, 1], "left"))
    mask = _within(np.concatenate(firsts), np.concatenate(stops), len(rows.ids))
    for row in np.flatnonzero(~is_spelled).tolist():
        if spans[row]:
            offsets, flags = offsets_in(row), mask[rows.offsets[row] : rows.offsets[row + 1]]
            for start, stop in (span for span in spans[row] if span[0] < span[1]):
                is_inside = (offsets[:, 1] > start) | (offsets[:, 0] >= start)
                flags |= is_inside & (offsets[:, 0] < stop)
    return mask


def _equal(first: Documents, second: Documents) -> NDArray[np.bool_]:
    if np.array_equal(first.offsets, second.offsets) and np.array_equal(first.utf8, second.utf8):
        return np.ones(len(first), bool)
    return np.array([a == b for a, b in zip(first.strings, second.strings, strict=True)], bool)


def _in_bytes(text: str, spans: list[Span]) -> list[int]:
    places = list(chain.from_iterable(spans))
    if text.isascii():
        return places
    steps = pairwise([0, *places])
    return list(accumulate(len(text[a:b].encode()) - len(text[b:a].encode()) for a, b in steps))


def _within(firsts: Offsets, stops: Offsets, count: int) -> NDArray[np.bool_]:
    """Of some ascending ranges, two may share a token."""
    edges = np.maximum.accumulate(np.column_stack([firsts, stops]).ravel())
    return np.repeat(np.arange(len(edges) + 1) % 2 == 1, np.diff(edges, prepend=0, append=count))
