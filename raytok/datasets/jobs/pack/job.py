"""`raytok pack` from start to end: scatter the documents to piles, then pack each pile."""

import json
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from typing import Any, TypeVar

from raytok.data.rows import Rows
from raytok.datasets.backlog import Task
from raytok.datasets.jobs.pack import held, scatter
from raytok.datasets.jobs.pack.checks import check_folders, refuse_overlong
from raytok.datasets.jobs.pack.index import make_index
from raytok.datasets.jobs.pack.mix import plan_mix
from raytok.datasets.jobs.pack.order import MixedOrder, Order
from raytok.datasets.jobs.pack.piles import PACK_COUNTS, Packer, Pile, Runs
from raytok.datasets.jobs.pack.scatter import LOSSES, Scatter, Source
from raytok.datasets.jobs.pack.spills import Run
from raytok.datasets.locations import Location
from raytok.datasets.options import PackOptions
from raytok.datasets.output import manifest
from raytok.datasets.output.drafts import Drafts
from raytok.datasets.output.finished import Finished
from raytok.datasets.output.folder import WORK, OutputFolder, read_notes
from raytok.datasets.output.store import Store, store_at
from raytok.datasets.plan.shards import part_names
from raytok.datasets.runner import LocalRunner, Progress, Runner, run_all
from raytok.errors import DatasetError
from raytok.options import option
from raytok.training.options import LABELS_COLUMN

VALIDATION = "validation"

_SPILL_JOURNAL = f"{WORK}/spills.jsonl"

Weighed = TypeVar("Weighed", Source, Run)


class PackJob:
    """Making one checks the arguments and reads the manifests. It writes nothing until `run`."""

    def __init__(
        self,
        inputs: Location | Iterable[Location],
        output: Location,
        options: PackOptions,
        overwrite: bool = False,
    ) -> None:
        self._overwrite, self._store = overwrite, store_at(output)
        self._folders = folders = Finished.all_at(inputs)
        self._has_labels = LABELS_COLUMN in folders[0].id_columns
        # Version 1 kept the validation split inside. It is cleared away, but never written.
        self._validations = [self._store / VALIDATION]
        if options.validation or "/" in self._store.path.strip("/") or not self._store.is_remote:
            self._validations.insert(0, self._store.sibling(f"-{VALIDATION}"))
        outputs = [self._store, *self._validations[: bool(options.validation)]]
        check_folders(folders, outputs, options)
        strategy = options.strategy or ("best-fit" if self._has_labels else "concat")
        self._may_cut = options.overlong or strategy == "concat" or not self._has_labels
        options = replace(options, strategy=strategy, overlong=options.overlong or "split")
        self._options = options
        self._sources = list(_sources(folders))
        self._remembered: dict[str, list[list[Rows]]] | None = None
        self._input = manifest.add_up(
            (s.part.record for s in self._sources), ("documents", "tokens")
        )
        self._order = Order.of(options, **self._input)
        self._identity = manifest.new_manifest(
            folders[0].manifest.tokenizer,
            asdict(options) | {"has_labels": self._has_labels},
            inputs=[
                manifest.Input(str(each.store), shards=manifest.digest(each.manifest.shards))
                for each in folders
            ],
        )

    def run(self, runner: Runner, progress: Progress | None = None) -> dict[str, Any]:
        started = time.perf_counter()
        if not self._may_cut:
            refuse_overlong(self._folders, self._options.length, runner)
        with self._store.writing(), ExitStack() as locks:
            splits = self._open_splits(locks)
            mix = self._mix(runner, progress) if self._options.is_mix else None
            finished = [folder.begin(self._plan_digest()) for folder in splits]
            if (losses := self._losses_if_whole(splits, finished)) is None:
                runs, losses = self._scatter(runner, progress)
                self._check_sides(runs)
                self._pack(runs, splits, finished, runner, progress)
            written = [
                manifest.add_up((entry["record"] for entry in folder.entries.values()), PACK_COUNTS)
                for folder in splits
            ]
            self._check_counts(written, losses, mix or [])
            for folder in reversed(splits):  # the first holds the spills
                folder.finish(losses=losses, mix=mix if folder is splits[0] else None)
        room = sum(counts["rows"] for counts in written) * self._options.length
        return {
            **written[0],
            VALIDATION: written[1] if self._order.held_out else None,
            **{f"input_{name}": count for name, count in self._input.items()},
            **losses,
            **({"mix": mix} if mix else {}),
            "fill": sum(counts["tokens"] for counts in written) / max(room, 1),
            "resumed_shards": sum(map(len, finished)),
            "seconds": time.perf_counter() - started,
        }

    def _mix(self, runner: Runner, progress: Progress | None) -> list[dict[str, Any]]:
        """Tells each source what to give, and returns the report on the folders."""
        if isinstance(runner, LocalRunner) and held.fits_in_memory(self._order.weight):
            self._remembered = {}
        index = make_index(self._sources, self._step(), runner, progress)
        by_name = {
            str(each.store): [s for s in self._sources if s.part.store is each.store]
            for each in self._folders
        }
        self._sources, weight, report = plan_mix(by_name, index, self._options)
        if self._options.weights or self._options.tokens:
            if not weight:
                raise DatasetError(f"{option('tokens')} is too few for a document; raise it")
            self._order = MixedOrder(**asdict(self._order), training_weight=weight)
        return report

    def _step(self, spills: Drafts | None = None, span: int = 1) -> Scatter:
        spills = spills or Drafts(self._store, WORK)
        return Scatter(self._options, self._order, spills, span, self._remembered)

    def _plan_digest(self) -> str:
        """Version 1 kept examples with nothing to learn, so its parts may not be these."""
        has_unlearned = any(
            record.get("unlearned")
            for folder in self._folders
            if folder.manifest.format_version == 1
            for record in folder.manifest.shards
        )
        may_drop = self._has_labels and (has_unlearned or self._options.overlong == "truncate")
        return manifest.digest(asdict(self._order) | ({"drops": True} if may_drop else {}))

    def _check_sides(self, runs: Mapping[int, Runs]) -> None:
        sides = {pile >= self._order.pile_counts[0] for pile, found in runs.items() if found}
        if self._order.held_out and len(sides) == 1:
            raise DatasetError(
                f"{option('validation', self._order.held_out)} sets "
                f"{'all' if True in sides else 'none'} of the "
                f"{self._input['documents']:,} documents aside; choose another share"
            )

    def _open_splits(self, locks: ExitStack) -> list[OutputFolder]:
        def opened(store: Store) -> OutputFolder:
            locks.enter_context(store.locked())
            return OutputFolder(store, self._identity, self._overwrite)

        splits = [main := opened(self._store)]
        if self._order.held_out:
            splits.append(opened(self._validations[0]))
        elif not (main.old and main.old.options.get(VALIDATION)):
            return splits
        if main.old and main.old.format_version == 1 and main.is_resumed:
            raise DatasetError(
                f"{self._store} was made by an earlier release, whose validation split is another; "
                f"choose another folder, or pass {option('overwrite', True)} to start again"
            )
        for store in self._validations[bool(self._order.held_out) :]:
            if (old := manifest.read_manifest(store)) and old.options.get(VALIDATION):
                opened(store).discard()  # its documents may be in the training split from now on
                store.remove(manifest.MANIFEST)
        return splits

    def _losses_if_whole(
        self, splits: list[OutputFolder], finished: list[set[str]]
    ) -> dict[str, int] | None:
        old, counts = splits[0].old, self._order.pile_counts[: len(splits)]
        is_whole = splits[0].is_resumed and tuple(map(len, finished)) == counts
        return old.losses if old and old.complete and is_whole else None

    def _scatter(
        self, runner: Runner, progress: Progress | None
    ) -> tuple[Mapping[int, Runs], dict[str, int]]:
        """Each pile's runs, and what `overlong` has cost."""
        weight = sum(self._order.pile_counts) * self._order.pile_weight
        if isinstance(runner, LocalRunner) and held.fits_in_memory(weight):
            return held.hold(self._sources, self._step(), runner, progress)
        spans = [1]
        while spans[0] * scatter.FAN_OUT < sum(self._order.pile_counts):
            spans.insert(0, spans[0] * scatter.FAN_OUT)
        notes = {note["name"]: note for note in read_notes(self._store, _SPILL_JOURNAL)}

        def take(note: dict[str, Any]) -> None:
            self._store.check_lock()
            self._store.add_line(_SPILL_JOURNAL, json.dumps(note).encode())
            notes[note["name"]] = note

        runs: dict[int, list[Run]] = {}
        losses = Counter(dict.fromkeys(LOSSES, 0))
        for level, span in enumerate(spans):
            spills = Drafts(self._store, f"{WORK}/spills-{level}")
            spills.open()
            tasks = list(self._scatter_tasks(self._step(spills, span), level, runs))
            left = [task for task in tasks if task.name not in notes]
            run_all(runner, left, take, progress, 4 * self._order.weight)
            (self._store / f"{WORK}/spills-{level - 1}").remove_all()
            runs = defaultdict(list)
            for note in (notes.pop(task.name) for task in tasks):
                losses.update(note["losses"])
                for run in map(Run._make, note["runs"]):
                    runs[run.first_pile].append(run)
        return runs, dict(losses)

    def _scatter_tasks(
        self, step: Scatter, level: int, runs: dict[int, list[Run]]
    ) -> Iterator[Task]:
        limit = self._order.pile_weight
        work: Callable[..., Any] = step.runs if level else step.parts
        groups: list[Sequence[Any]] = [
            g for first in sorted(runs) for g in _grouped(runs[first], limit)
        ]
        for number, group in enumerate(groups if level else _grouped(self._sources, limit)):
            name, nbytes = f"scatter-{level}-{number}", 4 * sum(each.weight for each in group)
            yield Task(name, partial(work, name=name, inputs=group), nbytes, name)

    def _pack(
        self,
        runs: Mapping[int, Runs],
        splits: list[OutputFolder],
        finished: list[set[str]],
        runner: Runner,
        progress: Progress | None,
    ) -> None:
        packer = Packer(self._options, self._has_labels, self._folders[0].vocabulary, self._store)
        first = 0
        for folder, done, count in zip(splits, finished, self._order.pile_counts, strict=False):
            piles = [Pile(n, runs.get(n, ())) for n in range(first, first + count)]
            first += count
            if self._options.strategy == "concat":
                piles = list(_chained(piles, self._options.length))
            pack = partial(packer.pack, drafts=folder.drafts)
            tasks = [
                Task(name, partial(pack, name=name, pile=pile), 4 * pile.tokens, name)
                for name, pile in zip(part_names(count), piles, strict=True)
                if name not in done
            ]
            with folder.committing() as commit:
                run_all(runner, tasks, commit, progress, 4 * sum(pile.tokens for pile in piles))

    def _check_counts(
        self, written: list[dict[str, int]], losses: dict[str, int], mix: list[dict[str, Any]]
    ) -> None:
        lost = sum(count for name, count in losses.items() if name.endswith("_tokens"))
        lost += sum(folder["available_tokens"] - folder["tokens"] for folder in mix)
        if (total := sum(counts["tokens"] for counts in written) + lost) != self._input["tokens"]:
            raise DatasetError(
                f"{self._store} accounts for {total} tokens, but the input has "
                f"{self._input['tokens']}; pass {option('overwrite', True)}"
            )


def _sources(folders: list[Finished]) -> Iterator[Source]:
    documents = weight = 0
    for folder in folders:
        for part in folder.parts:
            yield (source := Source(part, LABELS_COLUMN in folder.id_columns, documents, weight))
            documents, weight = documents + part.record["documents"], weight + source.weight


def _grouped(items: Iterable[Weighed], limit: int) -> list[list[Weighed]]:
    groups: list[list[Weighed]] = []
    room = 0
    for item in items:
        if not groups or item.weight > room:
            groups.append([])
            room = limit
        groups[-1].append(item)
        room -= item.weight
    return groups


def _chained(piles: list[Pile], length: int) -> Iterator[Pile]:
    """A pile writes the rows that begin in it."""
    position = 0
    for index, pile in enumerate(piles):
        start, position = -position % length, position + pile.tokens
        following, missing = [], -position % length if start < pile.tokens else 0
        while missing > 0 and (index := index + 1) < len(piles):
            following += [piles[index].runs] * bool(piles[index].tokens)
            missing -= piles[index].tokens
        yield replace(pile, start=start, following=following)
