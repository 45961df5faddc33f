"""Encodes checked rows into the columns that a job writes: ids, labels, or a preference pair."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from raytok.core.core import Core
from raytok.data.documents import Documents
from raytok.data.rows import Rows, offsets_of
from raytok.datasets.options import IGNORED
from raytok.datasets.shard.batches import Checked
from raytok.engines.options import EncodeOptions
from raytok.training.masks import learned_tokens
from raytok.training.recipe import Recipe


class Encoded(NamedTuple):
    columns: list[Rows]
    """The recipe's fields. A null row is empty in each."""
    counts: Counter[str]


def encode_rows(core: Core, recipe: Recipe, checked: Checked) -> Encoded:
    chats = np.array(
        [each is not None and each.is_chat for each in checked.examples.tolist()], bool
    )
    counts = Counter(
        documents=int((~checked.nulls).sum()),
        nulls=int(checked.nulls.sum()),
        bytes=checked.documents.nbytes,
        dropped_calls=sum(each.drops_calls for each in checked.examples[chats]),
    )
    columns = [Rows.empty(len(chats))] * len(recipe.fields)
    for chosen, are_chats in (~chats & ~checked.nulls, False), (chats, True):
        if chosen.any():
            rows = [] if chosen.all() else np.flatnonzero(chosen).tolist()
            new = _Alike(core, recipe, are_chats, counts).encode(
                checked.take(rows) if rows else checked
            )
            columns = (
                [old.replace(rows, each) for old, each in zip(columns, new, strict=True)]
                if rows
                else new
            )
    counts["tokens"] = sum(
        len(rows.ids) for rows in columns[: 1 if recipe.options.has_labels else None]
    )
    return Encoded(columns, counts)


class _Alike:
    """Encodes rows that are all chats, or all text, and adds to `counts`."""

    def __init__(self, core: Core, recipe: Recipe, are_chats: bool, counts: Counter[str]) -> None:
        self._core, self._job, self._are_chats, self._counts = (
            core,
            recipe.options,
            are_chats,
            counts,
        )
        self._options = recipe.for_chats if are_chats else recipe.for_text
        self._are_masked = are_chats and (
            self._job.sanitize_control_tokens or self._job.split_special_tokens
        )

    def encode(self, checked: Checked) -> list[Rows]:
        if self._job.rejected_column:
            return self._pairs(checked)
        if self._job.has_labels:
            columns = self._labelled(checked)
        elif self._options.max_length is None and not self._are_masked:
            columns = [self._core.encode_documents(checked.documents, self._options)]
        else:
            bare = self._bare(checked.documents)
            self._count_truncated(bare)
            columns = [self._options.finish(bare)]
        if self._job.append_eod is not None and not self._are_chats:  # a template may end turns so
            frame = self._options.before + self._options.after
            added = frame.count(eod := frame[-1]) * len(columns[0])
            self._counts["literal_eods"] += int(np.count_nonzero(columns[0].ids == eod)) - added
        return columns

    def _bare(self, texts: Documents) -> Rows:
        if not self._are_masked:
            return self._core.encode_documents(texts, self._options.bare)
        encode_text = partial(self._core.encode_text, options=EncodeOptions())
        sanitizer, cuts = self._core.sanitizer, self._core.cascade.cuts
        rows = [sanitizer.encode(text, cuts, encode_text) for text in texts.strings]
        return Rows(np.concatenate(rows), offsets_of(list(map(len, rows))))

    def _count_truncated(self, *columns: Rows) -> NDArray[np.bool_]:
        before, after, _, limit, _ = self._options
        longest = np.max([np.diff(rows.offsets) for rows in columns], axis=0) + len(before + after)
        are_cut: NDArray[np.bool_] = longest > (np.inf if limit is None else limit)
        self._counts["truncated"] += int(are_cut.sum())
        return are_cut

    def _labelled(self, checked: Checked) -> list[Rows]:
        options, texts = self._options, checked.documents
        bare = self._bare(texts)
        are_cut = self._count_truncated(bare)
        spelled = texts
        if self._are_masked:
            spelled = Documents(list(map(self._core.sanitizer.restored, texts.strings)))
        spans = [example.learned for example in checked.examples.tolist()]
        mask = learned_tokens(
            self._core.decoder, spelled, bare, spans, partial(self._offsets, texts)
        )
        blank = options._replace(
            before=(IGNORED,) * len(options.before), after=(IGNORED,) * len(options.after)
        )
        labels = blank.finish(Rows(np.where(mask, bare.ids, np.int32(IGNORED)), bare.offsets))
        if not self._are_chats:  # what ends a completion is learned, unless that was cut short
            ends = labels.offsets[1:][~are_cut | (options.truncation_side == "left")]
            for distance, token_id in enumerate(reversed(options.after), 1):
                labels.ids[ends - distance] = token_id
        learned = np.searchsorted(np.flatnonzero(labels.ids != IGNORED), labels.offsets)
        self._counts.update(learned=int(learned[-1]), unlearned=int((np.diff(learned) == 0).sum()))
        return [options.finish(bare), labels]

    def _offsets(self, texts: Documents, row: int) -> NDArray[np.int64]:
        if self._are_masked:
            return self._core.sanitizer.offsets(texts.strings[row])
        split = self._options.split_special_tokens
        _, offsets = self._core.reference.encode_with_offsets(texts.strings[row], split)
        return np.array(offsets, np.int64).reshape(-1, 2)

    def _pairs(self, checked: Checked) -> list[Rows]:
        """The prompt's ids are those that all three texts begin with, so that they and either
        answer's are the ids of that whole text."""
        texts = zip(*(example.texts for example in checked.examples.tolist()), strict=True)
        *answers, prompts = (self._bare(Documents(list(column))) for column in texts)
        self._count_truncated(*answers)
        chosen, rejected = map(self._options.finish, answers)
        prompts = prompts.frame(self._options.before, ())
        shared = np.fromiter(_shared_lengths(prompts, chosen, rejected), np.int64)
        halves = [
            Rows(
                rows.ids,
                np.append(np.column_stack([at := rows.offsets[:-1], at + shared]), len(rows.ids)),
            )
            for rows in (chosen, rejected)
        ]
        even = np.arange(len(shared)) * 2
        return [halves[0].take(even), halves[0].take(even + 1), halves[1].take(even + 1)]


def _shared_lengths(prompts: Rows, chosen: Rows, rejected: Rows) -> Iterator[int]:
    for prompt, first, second in zip(prompts, chosen, rejected, strict=True):
        limit = min(len(prompt), len(first), len(second))
        differs = (prompt[:limit] != first[:limit]) | (prompt[:limit] != second[:limit])
        yield int(differs.argmax()) if differs.any() else limit
