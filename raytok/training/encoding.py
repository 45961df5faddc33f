"""Encodes examples into the columns that a job writes: ids, labels, or a preference pair."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from raytok.chat.masking import Masking
from raytok.core.core import Core
from raytok.data.documents import Documents
from raytok.data.rows import Rows
from raytok.training.kinds import ExampleBatch, Kind
from raytok.training.masks import learned_tokens
from raytok.training.options import IGNORED
from raytok.training.recipe import Recipe


class Encoded(NamedTuple):
    columns: list[Rows]
    """The recipe's fields. A null row is empty in each."""
    counts: Counter[str]


def encode_rows(core: Core, recipe: Recipe[Any], batch: ExampleBatch) -> Encoded:
    kinds = [each.kind if each else Kind.TEXT for each in batch.examples.tolist()]
    counts = Counter(
        documents=int((~batch.nulls).sum()),
        nulls=int(batch.nulls.sum()),
        bytes=batch.documents.nbytes,
        dropped_calls=sum(each.drops_calls for each in batch.examples.tolist() if each),
    )
    columns = [Rows.empty(len(kinds))] * len(recipe.fields)
    for kind in Kind:
        if kinds.count(kind) == len(kinds) > 0 and not counts["nulls"]:
            columns = _Encoder(core, recipe, kind, counts).encode(batch)
        elif kind in kinds and (
            rows := np.flatnonzero([k is kind for k in kinds] & ~batch.nulls).tolist()
        ):
            new = _Encoder(core, recipe, kind, counts).encode(batch.take(rows))
            columns = [old.replace(rows, each) for old, each in zip(columns, new, strict=True)]
    counted = columns[:1] if recipe.options.has_labels else columns
    counts["tokens"] = sum(len(rows.ids) for rows in counted)
    return Encoded(columns, counts)


class _Encoder:
    """Encodes rows of one kind, and adds to `counts`."""

    def __init__(self, core: Core, recipe: Recipe[Any], kind: Kind, counts: Counter[str]) -> None:
        self._core, self._job, self._kind, self._counts = core, recipe.options, kind, counts
        if kind in (Kind.CHAT, Kind.CHAT_PAIR):
            flags = self._job.sanitize_control_tokens, self._job.split_special_tokens
            self._options, self._masking = recipe.for_chats, Masking.of(core, *flags)
        else:
            self._options, self._masking = recipe.for_text, Masking.of(core, False, False)

    def encode(self, batch: ExampleBatch) -> list[Rows]:
        if self._kind in (Kind.PAIR, Kind.CHAT_PAIR):
            return self._pairs(batch)
        if self._job.has_labels:
            columns = self._labelled(batch)
        elif self._options.max_length is None and not self._masking.is_on:
            columns = [self._core.encode_documents(batch.documents, self._options)]
        else:
            self._count_truncated(bare := self._bare(batch.documents))
            columns = [self._options.finish(bare)]
        if self._job.append_eod is not None and self._kind is not Kind.CHAT:  # it may end turns
            frame = self._options.before + self._options.after
            added = frame.count(eod := frame[-1]) * len(columns[0])
            self._counts["literal_eods"] += int(np.count_nonzero(columns[0].ids == eod)) - added
        return columns

    def _bare(self, texts: Documents) -> Rows:
        return self._masking.encode(texts, self._options.bare)

    def _count_truncated(self, *columns: Rows) -> None:
        are_cut = np.any(list(map(self._options.would_cut, columns)), axis=0)
        self._counts["truncated"] += int(are_cut.sum())

    def _labelled(self, batch: ExampleBatch) -> list[Rows]:
        options, texts, masking = self._options, batch.documents, self._masking
        self._count_truncated(bare := self._bare(texts))
        mask = learned_tokens(
            self._core.decoder,
            masking.restored(texts),
            bare,
            [example.learned for example in batch.examples.tolist()],
            lambda row: masking.offsets(texts.strings[row], options.split_special_tokens),
        )
        labels = Rows(np.where(mask, bare.ids, np.int32(IGNORED)), bare.offsets)
        labels = options.finish_labels(labels, IGNORED, self._kind is Kind.COMPLETION)
        learned = np.searchsorted(np.flatnonzero(labels.ids != IGNORED), labels.offsets)
        self._counts.update(learned=int(learned[-1]), unlearned=int((np.diff(learned) == 0).sum()))
        return [options.finish(bare), labels]

    def _pairs(self, batch: ExampleBatch) -> list[Rows]:
        """The prompt's ids are those that all three texts begin with, so that they and either
        answer's are the ids of that whole text."""
        texts = zip(*(example.texts for example in batch.examples.tolist()), strict=True)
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
