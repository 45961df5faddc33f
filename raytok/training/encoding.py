"""Encodes examples into the columns that a job writes: ids, labels, or a preference pair."""

from collections import Counter
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from raytok.core.core import Core
from raytok.core.input_options import InputOptions
from raytok.core.inputs import Inputs
from raytok.data.documents import Documents
from raytok.data.rows import Offsets, Rows
from raytok.tokens import shared_length
from raytok.training.bare import Bare
from raytok.training.kinds import ExampleBatch, Kind
from raytok.training.masks import learned_tokens
from raytok.training.options import IGNORED, PAIR_COLUMNS, ExampleOptions
from raytok.training.recipe import Recipe
from raytok.training.special import count_inside, special_ids

Flags = NDArray[np.bool_]


class Encoded(NamedTuple):
    columns: list[Rows]
    """The recipe's fields. A null row is empty in each."""
    counts: Counter[str]
    dropped: Flags
    """The rows that have nothing to learn, or are too short or too long. They are empty too."""


def encode_rows(core: Core, recipe: Recipe[Any], batch: ExampleBatch) -> Encoded:
    examples, nulls = batch.examples.tolist(), int(batch.nulls.sum())
    kinds = [each.kind if each else Kind.TEXT for each in examples]
    counts = Counter(name for each in filter(None, examples) for name in each.counts)
    columns, dropped = [Rows.empty(len(kinds))] * len(recipe.fields), np.zeros(len(kinds), bool)
    for kind in filter(kinds.__contains__, Kind):
        if kinds.count(kind) == len(kinds) and not nulls:
            columns, dropped = _Encoder(core, recipe, kind, counts).encode(batch)
        elif rows := np.flatnonzero([each is kind for each in kinds] & ~batch.nulls).tolist():
            new, dropped[rows] = _Encoder(core, recipe, kind, counts).encode(batch.take(rows))
            columns = [old.replace(rows, each) for old, each in zip(columns, new, strict=True)]
    counts.update(nulls=nulls, unlearned=int(dropped.sum()), chats=kinds.count(Kind.CHAT))
    for name, flags in _filtered(recipe.options, columns).items():
        flags &= ~(dropped | batch.nulls)
        counts[name] += int(flags.sum())
        counts["chats"] -= sum(kinds[row] is Kind.CHAT for row in np.flatnonzero(flags))
        dropped |= flags
    if dropped.any():
        columns = [
            each.between(each.offsets[:-1], np.where(dropped, each.offsets[:-1], each.offsets[1:]))
            for each in columns
        ]
    counts.update(
        documents=len(kinds) - nulls - int(dropped.sum()),
        tokens=sum(len(rows.ids) for rows in columns[: len(recipe.options.token_columns)]),
        bytes=batch.documents.nbytes,
    )
    if recipe.options.has_labels:
        counts["learned"] = int(np.count_nonzero(columns[1].ids != IGNORED))
    return Encoded(columns, counts, dropped)


def _filtered(options: ExampleOptions, columns: list[Rows]) -> dict[str, Flags]:
    """By the count that they go under. A preference pair goes if either whole text would."""
    if options.overlong != "drop" and not options.min_length:
        return {}
    lengths = np.array([np.diff(rows.offsets) for rows in columns[: len(options.token_columns)]])
    if options.token_columns == PAIR_COLUMNS:
        lengths = lengths[0] + lengths[1:]
    most = np.inf if options.max_length is None else options.max_length
    return {
        "too_long": lengths.max(axis=0) > most,
        "too_short": lengths.min(axis=0) < (options.min_length or 0),
    }


class _Encoder:
    """Encodes rows of one kind, and adds to `counts`."""

    def __init__(self, core: Core, recipe: Recipe[Any], kind: Kind, counts: Counter[str]) -> None:
        self._core, self._recipe, self._kind, self._counts = core, recipe, kind, counts
        self._options = recipe.for_kind(kind)
        is_chat = kind in (Kind.CHAT, Kind.CHAT_PAIR)
        self._boundaries = frozenset() if is_chat else recipe.boundaries

    def encode(self, batch: ExampleBatch) -> tuple[list[Rows], Flags]:
        """The columns, and which rows have nothing to learn."""
        if self._kind in (Kind.PAIR, Kind.CHAT_PAIR):
            return self._pairs(batch)
        if self._kind is Kind.SENTENCE_PAIR:
            return self._sentence_pairs(batch), np.zeros(len(batch.nulls), bool)
        if self._recipe.options.has_labels:
            return self._labelled(batch)
        is_quick = self._kind is Kind.TEXT and self._options.max_length is None
        ids = self._framed_at_once(batch) if is_quick else self._unlabelled(batch)
        if self._kind is Kind.TEXT:
            found = self._count_inside(ids, self._core.derived(special_ids))
            self._counts["special_tokens"] += int(found.sum())
        return [ids], np.zeros(len(ids), bool)

    def _count_inside(self, rows: Rows, token_ids: frozenset[int]) -> Offsets:
        return count_inside(rows, self._options, token_ids, self._core.reference.id_limit)

    def _sentence_pairs(self, batch: ExampleBatch) -> list[Rows]:
        options = cast(InputOptions, self._recipe.for_sentence_pairs)
        seconds = Documents([example.texts[1] for example in batch.examples.tolist()])
        inputs = Inputs(self._core, [batch.documents, seconds], options)
        self._counts["truncated"] += int(inputs.are_cut.sum())
        return [inputs.ids(), inputs.type_ids()]

    def _framed_at_once(self, batch: ExampleBatch) -> Rows:
        """The engine adds the special tokens. Few documents have any, and those are done again."""
        framed = self._core.encode_documents(batch.documents, self._options)
        if not (self._options.before or self._options.after):
            return framed
        are_odd = self._options.doubles(framed) | (self._count_inside(framed, self._boundaries) > 0)
        rows = np.flatnonzero(are_odd).tolist()
        return framed.replace(rows, self._unlabelled(batch.take(rows))) if rows else framed

    def _unlabelled(self, batch: ExampleBatch) -> Rows:
        bare = self._bare(batch.documents, batch).ids
        inner = bare.between(*self._options.inside_own(bare))
        self._count_truncated(inner)
        rows = self._options.finish(inner)
        ends_nothing = (np.diff(inner.offsets) == 0) & self._recipe.adds_eod
        return rows.between(rows.offsets[:-1], rows.offsets[1:] - ends_nothing)

    def _bare(self, texts: Documents, batch: ExampleBatch) -> Bare:
        sanitizers = [each and each.sanitizer for each in batch.examples.tolist()]
        bare = Bare.of(self._core, texts, sanitizers, self._options)
        if self._boundaries:
            bare, count = bare.with_inner_tokens_as_text(self._boundaries)
            self._counts["literal_eods"] += count
        return bare

    def _count_truncated(self, *columns: Rows) -> None:
        are_cut = np.any(list(map(self._options.would_cut, columns)), axis=0)
        self._counts["truncated"] += int(are_cut.sum())

    def _labelled(self, batch: ExampleBatch) -> tuple[list[Rows], Flags]:
        options, bare = self._options, self._bare(batch.documents, batch)
        spans = [example.learned for example in batch.examples.tolist()]
        mask = learned_tokens(bare.offsets(), bare.ids.offsets, spans)
        labels = Rows(np.where(mask, bare.ids.ids, np.int32(IGNORED)), bare.ids.offsets)
        starts, stops = options.inside_own(bare.ids)
        self._count_truncated(inner := bare.ids.between(starts, stops))
        learns_end = stops < bare.ids.offsets[1:]
        learns_end[learns_end] = mask[stops[learns_end]]
        learns_end |= self._kind is Kind.COMPLETION
        labels = options.finish_labels(labels.between(starts, stops), IGNORED, learns_end)
        dropped = (np.diff(labels.offsets) == labels.count(IGNORED)) | _are_unanswered(batch)
        return [options.finish(inner), labels], dropped

    def _pairs(self, batch: ExampleBatch) -> tuple[list[Rows], Flags]:
        """The prompt's ids are those that all three texts begin with, so that they and either
        answer's are the ids of that whole text."""
        options = self._options
        texts = zip(*(example.texts for example in batch.examples.tolist()), strict=True)
        bare = [self._bare(Documents(list(column)), batch).ids for column in texts]
        *answers, prompts = (rows.between(*options.inside_own(rows)) for rows in bare)
        self._count_truncated(*answers)
        chosen, rejected = map(options.finish, answers)
        triples = zip(prompts.frame(options.before, ()), chosen, rejected, strict=True)
        shared = np.array([min(shared_length(p, a), shared_length(p, b)) for p, a, b in triples])
        columns = [
            chosen.between(chosen.offsets[:-1], chosen.offsets[:-1] + shared),
            *(
                rows.between(rows.offsets[:-1] + shared, rows.offsets[1:])
                for rows in (chosen, rejected)
            ),
        ]
        are_cut = np.any(list(map(options.would_cut, answers)), axis=0)
        are_alike = list(map(np.array_equal, *columns[1:]))
        shortest = np.minimum(*(np.diff(rows.offsets) for rows in columns[1:]))
        lost_answer = are_cut & ((shortest <= len(options.after)) | are_alike)
        dropped = _are_unanswered(batch) | (shortest == 0) | lost_answer
        return [chosen, rejected] if self._recipe.options.pairs == "whole" else columns, dropped


def _are_unanswered(batch: ExampleBatch) -> Flags:
    return np.array([example.is_unanswered for example in batch.examples.tolist()], bool)
