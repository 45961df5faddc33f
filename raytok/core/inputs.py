"""Lays texts or pairs into a model's inputs, by the post-processor's template.

A row is a few *runs*: one for each slot of the template, and its padding. Each run is a stretch of
one array, which holds all the texts' ids, the special tokens and some pad tokens. So one gather
makes every row, and the masks and type ids, which are constant over a run, are one `repeat` each.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raytok.core.core import Core
from raytok.core.input_options import InputOptions, Padding
from raytok.core.windows import check_size, find_windows
from raytok.data.documents import Documents
from raytok.data.rows import Offsets, Rows, offsets_of
from raytok.engines.alignment import COLUMNS, WORD, Places, offsets_in
from raytok.engines.options import EncodeOptions
from raytok.forks import lazy
from raytok.loading.post_processor import FIRST, Slot
from raytok.tokens import Ids

Column = NDArray[np.int64]
NOTHING = -1
"""The word and the text of a token that is in none."""


class Inputs:
    """Each column has the rows one after another, from `bounds[i]` to `bounds[i + 1]`."""

    def __init__(self, core: Core, texts: Sequence[Documents], options: InputOptions) -> None:
        """`texts` are one batch, or the two of some pairs."""
        self._core, self._texts, self._options = core, texts, options
        self._ends, self._rows = _encode(core, texts, options)
        order = [FIRST - slot.id for slot in options.template if slot.id < 0]
        lengths = [np.diff(rows.offsets) for rows in self._rows]
        self.items, windows = find_windows(lengths, options.truncation, order)
        """The text or pair that each row is of."""
        self.are_cut = sum(each.lengths for each in windows) < np.sum(lengths, 0)[self.items]

        pad = options.padding or Padding(0, "right")
        slots = [*options.template, Slot(pad.id, pad.type_id)]
        bases = offsets_of([len(rows.ids) for rows in self._rows])
        starts, sizes, types = np.ones((3, len(slots), len(self.items)), np.int64)
        for run, slot in enumerate(slots):
            starts[run], types[run] = bases[-1] + run, slot.type_id
            if (text := FIRST - slot.id) >= 0:
                start, sizes[run], are_later = windows[text]
                starts[run] = bases[text] + self._rows[text].offsets[self.items] + start
                types[run, are_later > 0] = slot.later_type_id
        self.lengths = sizes[:-1].sum(axis=0)
        """Of each row, without its padding."""
        sizes[-1] = _padding(self.lengths, options.padding)
        added = np.array([slot.id for slot in slots] + [pad.id] * sizes[-1].max(initial=0), "i4")
        self._source: Ids = np.concatenate([*(rows.ids for rows in self._rows), added])

        self._runs = (np.arange(len(slots)) - (pad.side == "left")) % len(slots)
        """The slots in their order in a row. The padding's is the last slot."""
        self._slot_ids = np.array([slot.id for slot in slots])
        self._starts, self._sizes, self._types = (a[self._runs].T for a in (starts, sizes, types))
        """By row and run."""
        self._run_bounds = offsets_of(self._sizes.ravel())
        self.bounds = self._run_bounds[:: len(slots)].copy()

    @lazy
    def _index(self) -> Offsets:
        index = self._spread(self._starts - self._run_bounds[:-1].reshape(self._starts.shape))
        index += np.arange(len(index))
        return index

    def _spread(self, by_run: NDArray[Any]) -> Column:
        values = np.empty(self._sizes.shape, np.int64)
        values[:] = by_run
        return values.repeat(self._sizes.ravel())

    def ids(self) -> Rows:
        return Rows(self._source.take(self._index), self.bounds)

    def type_ids(self) -> Rows:
        return Rows(self.token_type_ids().astype(np.int32), self.bounds)

    def input_ids(self) -> Column:
        return self._source.astype(np.int64).take(self._index)

    def token_type_ids(self) -> Column:
        return self._spread(self._types)

    def attention_mask(self) -> Column:
        return self._spread(self._runs != len(self._runs) - 1)

    def special_tokens_mask(self) -> Column:
        return self._spread(self._slot_ids[self._runs] >= 0)

    def sequence_ids(self) -> Column:
        return self._spread(np.maximum(FIRST - self._slot_ids[self._runs], NOTHING))

    def offset_mapping(self) -> Column:
        places = self._places(counts_words=False).take(self._index, axis=0)
        firsts = self._run_bounds[:-1][self._sizes.ravel() > 0]
        return offsets_in(places, self._core.spec.post_processor.trims, firsts).astype(np.int64)

    def word_ids(self) -> Column:
        if self._ends is None:
            options = self._options._replace(offsets=True)
            return Inputs(self._core, self._texts, options).word_ids()
        return np.asarray(self._places(counts_words=True)[self._index, WORD], np.int64)

    def _places(self, counts_words: bool) -> Places:
        """Beside `_source`."""
        assert self._ends is not None
        split, align = self._options.split_special_tokens, self._core.cascade.align
        batches = zip(self._ends, self._rows, strict=True)
        own = [align(texts, rows, split, counts_words) for texts, rows in batches]
        added = np.zeros((len(self._source) - sum(map(len, own)), len(COLUMNS)), np.int32)
        added[:, WORD] = NOTHING
        return np.concatenate([*own, added])

    def as_matrix(self, column: Column) -> Column:
        """If the rows have one length."""
        rows = len(self.items)
        return column.reshape(rows, len(column) // max(rows, 1), *column.shape[1:])


def _encode(
    core: Core, texts: Sequence[Documents], options: InputOptions
) -> tuple[list[Documents] | None, list[Rows]]:
    """The ids of each batch, or of enough of it. Also the text that they are of, unless that may
    have lost its start."""
    bare, cut = EncodeOptions(split_special_tokens=options.split_special_tokens), options.truncation
    if cut is None or cut.stride is not None or (options.offsets and cut.side == "left"):
        return list(texts), [core.encode_documents(each, bare) for each in texts]
    # Which text of a pair is the longer decides the last id, so only one batch is cut short.
    larger = int(len(texts) == 2 and texts[1].rough_bytes >= texts[0].rough_bytes)
    rows = [core.encode_documents(each, bare) for n, each in enumerate(texts) if n != larger]
    count = max([cut.room, *(np.diff(each.offsets).max(initial=0) for each in rows)])
    ends = list(texts)
    ends[larger], shortened = core.cascade.encode_ends(texts[larger], bare, count, cut.side)
    rows.insert(larger, shortened)
    return ends if cut.side == "right" else None, rows


def _padding(lengths: Offsets, padding: Padding | None) -> Offsets:
    if padding is None:
        return 0 * lengths
    width = lengths.max(initial=0) if padding.length is None else padding.length
    width += -width % (padding.multiple or 1)
    check_size(float(width) * len(lengths))
    return np.maximum(width - lengths, 0)
