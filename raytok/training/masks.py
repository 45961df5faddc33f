"""Finds the tokens that overlap the learned stretches of some texts."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from raytok.data.rows import Offsets
from raytok.engines.options import Span

_ROW = 1 << 32
"""Each row's positions are moved this much past the last row's, so that all of them ascend."""


def learned_tokens(
    offsets: NDArray[np.int32], bounds: Offsets, spans: Sequence[list[Span]]
) -> NDArray[np.bool_]:
    """A flag for each token, given the offsets, the rows' bounds, and each row's spans in order."""
    shifts = (np.arange(len(spans)) * _ROW).repeat(np.diff(bounds))
    shifted = [(n * _ROW + a, n * _ROW + b) for n, row in enumerate(spans) for a, b in row if a < b]
    learned = np.array(shifted, np.int64).reshape(-1, 2)
    firsts = (offsets[:, 1] + shifts).searchsorted(learned[:, 0], "right")
    stops = (offsets[:, 0] + shifts).searchsorted(learned[:, 1])
    edges = np.maximum.accumulate(np.column_stack([firsts, stops]).ravel())  # two may share a token
    runs = np.diff(edges, prepend=0, append=len(offsets))
    return np.repeat(np.arange(len(runs)) % 2 == 1, runs)
