"""Encodes only as much of each long document as truncation will keep."""

from collections.abc import Callable
from typing import Any

import numpy as np

from raytok.compiler.cuts import FIRST_WINDOW, Cuts
from raytok.data.documents import Documents
from raytok.data.rows import Rows, Side, offsets_of
from raytok.errors import InputError

LIKELY_CHARACTERS_PER_ID = 6
MIN_SAVED_CHARACTERS = 4096
"""Less is encoded in the time that finding a cut may take. A cut is looked for in this much."""
GROWTH = 4


def is_worth_cutting(size: int, count: int) -> bool:
    return size > count * LIKELY_CHARACTERS_PER_ID + MIN_SAVED_CHARACTERS


def encode_ends(
    documents: Documents, count: int, side: Side, cuts: Cuts, encode: Callable[[Documents], Rows]
) -> tuple[Documents, Rows]:
    """Each document, or enough of it for over `count` ids with its `side` cut off, and the ids."""
    sizes, enough = documents.rough_sizes, max(count, 1)
    while is_worth_cutting(sizes.max(initial=0), enough):
        ends = _ends(documents, enough, side, cuts)
        try:
            rows = encode(ends)
        except InputError:
            documents.check_utf8()  # names the position in the whole document
            raise
        if ((np.diff(rows.offsets) > count) | (ends.rough_sizes == sizes)).all():
            return ends, rows
        enough *= GROWTH
    return documents, encode(documents)


def _ends(documents: Documents, count: int, side: Side, cuts: Cuts) -> Documents:
    if documents.holds_strings:
        return Documents([_end(text, count, side, cuts) for text in documents.strings])
    documents.check_utf8()
    ends = [_end(documents.row(row), count, side, cuts) for row in range(len(documents))]
    return Documents(np.concatenate(ends), offsets_of(list(map(len, ends))), is_valid=True)


def _end(text: Any, count: int, side: Side, cuts: Cuts) -> Any:
    if not (isinstance(text, str | np.ndarray) and is_worth_cutting(len(text), count)):
        return text
    size = count * LIKELY_CHARACTERS_PER_ID
    start = size if side == "right" else len(text) - size - FIRST_WINDOW
    cut = cuts.near(text, start) if isinstance(text, str) else None
    if side == "right":
        return text[: cut or cuts.after(text[: start + MIN_SAVED_CHARACTERS], start)]
    cut = cut or cuts.before(text, start, max(start - MIN_SAVED_CHARACTERS, 0))
    return text if cut is None else text[cut + cuts.gap :]
