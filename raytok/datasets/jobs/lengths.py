"""How many documents there are of each length: exact, and small however many there are."""

from collections import Counter
from typing import Any

import numpy as np

from raytok.data.rows import Offsets

PERCENTILES = (50, 90, 99)

Lengths = Counter[int]


def lengths_of(lengths: Offsets) -> Lengths:
    values, counts = np.unique(lengths, return_counts=True)
    return Counter(dict(zip(values.tolist(), counts.tolist(), strict=True)))


def summarize(lengths: Lengths) -> dict[str, Any]:
    """A percentile is the least length that so many of the documents do not exceed."""
    values = sorted(lengths) or [0]
    totals = np.cumsum([lengths[value] for value in values])
    documents, tokens = int(totals[-1]), sum(length * count for length, count in lengths.items())
    ranks = {f"p{share}": -(-documents * share // 100) for share in PERCENTILES}
    spread = {name: values[np.searchsorted(totals, rank)] for name, rank in ranks.items()}
    spread = {"min": values[0], **spread, "max": values[-1]}
    return {"documents": documents, "tokens": tokens, "lengths": spread}


def histogram(lengths: Lengths) -> list[dict[str, int]]:
    """Each bar ends at a power of two."""
    bars = Counter[int]()
    for length, count in lengths.items():
        bars[max(length - 1, 0).bit_length()] += count
    powers = range(min(bars), max(bars) + 1) if bars else ()
    return [
        {"from": power and (1 << power) // 2 + 1, "to": 1 << power, "rows": bars[power]}
        for power in powers
    ]
