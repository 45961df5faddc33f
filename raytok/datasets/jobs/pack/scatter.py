"""Sends documents towards their piles. These are tasks, and run on workers.

A task writes at most `FAN_OUT` runs for each batch, so that runs stay long enough to read quickly.
With more piles than that, each range of piles is scattered again.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from raytok.data.rows import Rows
from raytok.datasets.jobs.pack.order import DOCUMENT_WEIGHT, Order
from raytok.datasets.jobs.pack.spills import Placed, Run, read_runs, write_runs
from raytok.datasets.options import PackOptions
from raytok.datasets.output.drafts import Drafts
from raytok.datasets.output.finished import Part
from raytok.errors import DatasetError
from raytok.training.options import IDS_COLUMN, IGNORED, LABELS_COLUMN

FAN_OUT = 128

LOSSES = ("dropped_documents", "dropped_tokens", "truncated_documents", "truncated_tokens")


@dataclass(frozen=True)
class Source:
    part: Part
    has_labels: bool
    documents_before: int
    weight_before: int

    @property
    def mismatch(self) -> str:
        return f"{self.part.store}/{self.part.record['name']} is not what its manifest lists"

    @property
    def weight(self) -> int:
        return int(self.part.record["tokens"] + DOCUMENT_WEIGHT * self.part.record["documents"])


@dataclass(frozen=True)
class Scatter:
    options: PackOptions
    order: Order
    spills: Drafts
    span: int
    """How many piles share a run."""

    def parts(self, _: object, name: str, inputs: Sequence[Source]) -> dict[str, Any]:
        losses = Counter[str]()
        placed = (each for source in inputs for each in self.read(source, losses))
        return {"name": name, "runs": self._spill(name, placed), "losses": losses}

    def runs(self, _: object, name: str, inputs: Sequence[Run]) -> dict[str, Any]:
        placed = read_runs(self.spills.store, inputs)
        return {"name": name, "runs": self._spill(name, placed), "losses": {}}

    def _spill(self, task: str, batches: Iterable[Placed]) -> list[Run]:
        runs: list[Run] = []
        with self.spills.attempt(task) as (folder, name), (folder / "runs").open("wb") as file:
            for placed in _gathered(batches, self.order.pile_weight):
                runs += write_runs(file, f"{name}/runs", placed, self.span)
        return runs

    def read(self, source: Source, losses: Counter[str]) -> Iterator[Placed]:
        number, position, part = source.documents_before, source.weight_before, source.part
        if not part.store.is_remote:  # that would be a second download
            part.check()
        for rows, *labels in part.read([IDS_COLUMN, *[LABELS_COLUMN] * source.has_labels]):
            counted = np.arange(len(rows))
            positions = position + rows.offsets[:-1] + DOCUMENT_WEIGHT * counted
            keys, piles = self.order.place(rows, number + counted, positions)
            if labels:
                rows = Rows(np.where(labels[0].ids == IGNORED, ~rows.ids, rows.ids), rows.offsets)
            placed = Placed(rows, keys, piles)
            number, position = number + len(rows), position + placed.weight
            placed = self._within_length(placed, losses)
            yield _with_something_to_learn(placed, losses) if labels else placed
        if part.record["files"] and position != source.weight_before + source.weight:
            raise DatasetError(source.mismatch)

    def _within_length(self, placed: Placed, losses: Counter[str]) -> Placed:
        lengths, limit = np.diff(placed.rows.offsets), self.options.length
        overlong = lengths[lengths > limit]
        if self.options.overlong == "drop":
            losses.update(dropped_documents=len(overlong), dropped_tokens=int(overlong.sum()))
            return placed.take(np.flatnonzero(lengths <= limit))
        if self.options.overlong == "truncate":
            cut = int((overlong - limit).sum())
            losses.update(truncated_documents=len(overlong), truncated_tokens=cut)
            return Placed(placed.rows.truncate(limit, "right"), placed.keys, placed.piles)
        return placed


def _with_something_to_learn(placed: Placed, losses: Counter[str]) -> Placed:
    offsets = placed.rows.offsets
    is_learned = np.diff(np.searchsorted(np.flatnonzero(placed.rows.ids >= 0), offsets)) > 0
    lengths = np.diff(offsets)[~is_learned]
    losses.update(dropped_documents=len(lengths), dropped_tokens=int(lengths.sum()))
    return placed.take(np.flatnonzero(is_learned))


def _gathered(batches: Iterable[Placed], weight: int) -> Iterator[Placed]:
    pending: list[Placed] = []
    for batch in batches:
        pending += [batch] * bool(len(batch.rows))
        if sum(each.weight for each in pending) >= weight:
            whole, pending = Placed.concatenate(pending), []
            yield whole
    if pending:
        yield Placed.concatenate(pending)
