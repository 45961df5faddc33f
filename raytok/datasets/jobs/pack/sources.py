"""Reads the parts that are to be packed, and gives each document its key and its pile."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from raytok.data.rows import Offsets, Rows
from raytok.datasets.jobs.pack.order import DOCUMENT_WEIGHT, Order
from raytok.datasets.jobs.pack.shares import Draw, Share
from raytok.datasets.jobs.pack.spills import Placed
from raytok.datasets.options import PackOptions
from raytok.datasets.output.finished import Finished, Part
from raytok.errors import DatasetError
from raytok.training.options import IDS_COLUMN, IGNORED, LABELS_COLUMN

LOSSES = ("dropped_documents", "dropped_tokens", "truncated_documents", "truncated_tokens")

Flags = NDArray[np.bool_]


@dataclass(frozen=True)
class Source:
    part: Part
    has_labels: bool
    documents_before: int
    weight_before: int
    draw: Draw | None = None
    """What a mix takes of it."""

    @property
    def name(self) -> str:
        return f"{self.part.store}/{self.part.record.name}"

    @property
    def documents(self) -> int:
        return self.part.record.documents

    @property
    def most_tokens(self) -> int:
        """It gives the output no more than these."""
        return self.draw.tokens if self.draw else self.part.record.tokens

    @property
    def weight(self) -> int:
        return self.part.record.tokens + DOCUMENT_WEIGHT * self.documents

    def read(self) -> Iterator[list[Rows]]:
        """Gives its ids, and any labels."""
        if not self.part.store.is_remote:  # that would be a second download
            self.part.check()
        documents, tokens = self.documents, self.part.record.tokens
        for batch in self.part.read([IDS_COLUMN, *[LABELS_COLUMN] * self.has_labels]):
            documents, tokens = documents - len(batch[0]), tokens - len(batch[0].ids)
            if documents < 0 or tokens < 0:
                break
            yield batch
        if self.part.record.files and (documents or tokens):
            raise DatasetError(f"{self.name} is not what its manifest lists")


def sources_in(folders: Iterable[Finished]) -> Iterator[Source]:
    documents = weight = 0
    for folder in folders:
        for part in folder.parts:
            source = Source(part, LABELS_COLUMN in folder.id_columns, documents, weight)
            documents, weight = documents + source.documents, weight + source.weight
            yield source


@dataclass(frozen=True)
class Placer:
    options: PackOptions
    order: Order

    def read(self, source: Source, losses: Counter[str]) -> Iterator[Placed]:
        number, position, draw = source.documents_before, source.weight_before, source.draw
        are_duplicates = draw.are_duplicates(source.documents) if draw else None
        before = list(draw.before if draw else ())
        for batch in source.read():
            whole = batch[0]
            counted = np.arange(len(whole))
            numbers = number + counted
            positions = position + whole.offsets[:-1] + DOCUMENT_WEIGHT * counted
            number += len(whole)
            position += len(whole.ids) + DOCUMENT_WEIGHT * len(whole)
            rows, are_kept = self.cut(batch, losses)
            if are_duplicates is not None:
                are_copies = are_duplicates[numbers - source.documents_before]
                _count(losses, "duplicate", np.diff(rows.offsets)[are_copies])
                are_kept &= ~are_copies
            placed = Placed(rows, *self.order.place(whole, numbers, positions))
            if draw and draw.share:
                is_training = are_kept & (placed.piles < self.order.pile_counts[0])
                yield from self._passes(rows, numbers, is_training, draw.share, before)
                are_kept &= ~is_training
            yield placed.take(np.flatnonzero(are_kept))

    def _passes(
        self, rows: Rows, numbers: Offsets, is_training: Flags, share: Share, before: list[int]
    ) -> Iterator[Placed]:
        lengths = np.diff(rows.offsets)
        own = np.flatnonzero(is_training & (lengths > 0))
        count = self.order.pile_counts[0]
        for chosen, keys, piles in share.place(numbers[own], lengths[own], before, count):
            yield Placed(rows if len(chosen) == len(rows) else rows.take(own[chosen]), keys, piles)

    def cut(self, batch: list[Rows], losses: Counter[str]) -> tuple[Rows, Flags]:
        """Returns the rows of a `Placed`, after `overlong`, and which of them stay."""
        rows, *labels = batch
        if labels:
            rows = Rows(np.where(labels[0].ids == IGNORED, ~rows.ids, rows.ids), rows.offsets)
        lengths, limit = np.diff(rows.offsets), self.options.length
        are_kept = (lengths <= limit) | (self.options.overlong != "drop")
        if self.options.overlong == "truncate":
            _count(losses, "truncated", lengths[lengths > limit] - limit)
            rows = rows.truncate(limit, "right")
        if labels:
            are_kept &= np.diff(np.searchsorted(np.flatnonzero(rows.ids >= 0), rows.offsets)) > 0
        _count(losses, "dropped", np.diff(rows.offsets)[~are_kept])
        return rows, are_kept


def _count(losses: Counter[str], kind: str, lengths: Offsets) -> None:
    losses.update({f"{kind}_documents": len(lengths), f"{kind}_tokens": int(lengths.sum())})
