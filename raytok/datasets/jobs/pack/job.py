"""`raytok pack` from start to end: choose the mix, scatter to piles, and pack each pile."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace
from typing import Any

from raytok.datasets.jobs.pack import held, splits
from raytok.datasets.jobs.pack.checks import check_folders, refuse_overlong
from raytok.datasets.jobs.pack.index import make_index
from raytok.datasets.jobs.pack.mix import plan_mix
from raytok.datasets.jobs.pack.order import MixedOrder, Order
from raytok.datasets.jobs.pack.piles import Packer, Pile, Runs
from raytok.datasets.jobs.pack.scatter import scatter
from raytok.datasets.jobs.pack.sources import Placer, Source, sources_in
from raytok.datasets.jobs.pack.splits import VALIDATION, Split
from raytok.datasets.locations import Location
from raytok.datasets.options import PackOptions
from raytok.datasets.output.finished import Finished
from raytok.datasets.output.folder import OutputFolder
from raytok.datasets.output.manifest import Input, Manifest
from raytok.datasets.output.store import store_at
from raytok.datasets.records import PACK_COUNTS, add_up, digest
from raytok.datasets.runner import LocalRunner, Progress, Runner, StartRunner
from raytok.errors import DatasetError
from raytok.options import option
from raytok.training.options import LABELS_COLUMN

Losses = dict[str, int]
Report = list[dict[str, Any]]
"""What a mix takes of each folder."""


def pack(
    inputs: Location | Iterable[Location],
    output: Location,
    given: PackOptions,
    start_runner: StartRunner,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Runs the job, and returns its counts."""
    started, folders = time.perf_counter(), Finished.all_at(inputs)
    has_labels = LABELS_COLUMN in folders[0].id_columns
    strategy = given.strategy or ("best-fit" if has_labels else "concat")
    options = replace(given, strategy=strategy, overlong=given.overlong or "split")
    stores = splits.stores_of(store_at(output), bool(options.validation))
    check_folders(folders, stores, options)
    job, read = _describe(folders, options, has_labels), _input_counts(folders)
    with start_runner(4 * read["tokens"]) as runner:
        if has_labels and strategy == "best-fit" and not given.overlong:
            refuse_overlong(folders, options.length, runner)
        with splits.locked_splits(stores, job, overwrite) as outputs:
            old = outputs[0].folder.old
            if old and all(is_resumed and folder.is_whole for folder, is_resumed in outputs):
                losses, mix = old.losses or {}, old.mix
                resumed = sum(len(folder.records) for folder, _ in outputs)
                outputs[0].folder.tidy()
            else:
                losses, mix, resumed = _write(folders, outputs, job, options, runner, progress)
    written = [add_up(folder.records, PACK_COUNTS) for folder, _ in outputs]
    room = sum(counts["rows"] for counts in written) * options.length
    return {
        **written[0],
        VALIDATION: written[1] if options.validation else None,
        **{f"input_{name}": count for name, count in read.items()},
        **losses,
        **({"mix": mix} if mix else {}),
        "fill": sum(counts["tokens"] for counts in written) / max(room, 1),
        "resumed_shards": resumed,
        "seconds": time.perf_counter() - started,
    }


def _write(
    folders: list[Finished],
    outputs: list[Split],
    job: Manifest,
    options: PackOptions,
    runner: Runner,
    progress: Progress | None,
) -> tuple[Losses, Report | None, int]:
    """Returns the losses, the report on any mix, and how many parts were there already."""
    sources, mix = list(sources_in(folders)), None
    placer = Placer(options, Order.of(options, **_input_counts(folders)))
    if options.is_mix:
        sources, placer, mix = _mix(folders, sources, placer, runner, progress)
    splits.begin(outputs, job, digest(asdict(placer.order)))
    targets = [folder for folder, _ in outputs]
    resumed = sum(folder.has(record) for folder in targets for record in folder.records)

    runs, losses = _make_piles(sources, placer, targets[0], runner, progress)
    _check_sides(runs, placer.order)
    packer = Packer(options, job.options["has_labels"], folders[0].vocabulary, targets[0].store)
    first = 0
    for folder, count in zip(targets, placer.order.pile_counts, strict=False):
        piles = [Pile(number, runs.get(number, ())) for number in range(first, first + count)]
        packer.write(piles, folder, runner, progress)
        first += count

    _check_counts(folders, targets, losses, mix or [])
    for folder in targets[1:]:
        folder.finish(losses=losses)
    targets[0].finish(losses=losses, mix=mix)  # last, because it holds the spills
    return losses, mix, resumed


def _describe(folders: list[Finished], options: PackOptions, has_labels: bool) -> Manifest:
    stored = asdict(options) | {"has_labels": has_labels}
    del stored["allow_unmarked"]  # it changes no row
    inputs = [Input(str(each.store), shards=each.manifest.digest) for each in folders]
    return Manifest.of(folders[0].manifest.tokenizer, stored, inputs)


def _input_counts(folders: list[Finished]) -> dict[str, int]:
    records = (record for folder in folders for record in folder.manifest.shards)
    return add_up(records, ("documents", "tokens"))


def _mix(
    folders: list[Finished],
    sources: list[Source],
    placer: Placer,
    runner: Runner,
    progress: Progress | None,
) -> tuple[list[Source], Placer, Report]:
    """Returns the sources with what each is to give, and the placer for so much."""
    options, index = placer.options, make_index(sources, placer, runner, progress)
    by_name = {str(f.store): [s for s in sources if s.part.store is f.store] for f in folders}
    sources, weight, report = plan_mix(by_name, index, options)
    if options.weights or options.tokens:
        if not weight:
            raise DatasetError(f"{option('tokens')} is too few for a document; raise it")
        placer = Placer(options, MixedOrder(**asdict(placer.order), training_weight=weight))
    return sources, placer, report


def _make_piles(
    sources: list[Source],
    placer: Placer,
    folder: OutputFolder,
    runner: Runner,
    progress: Progress | None,
) -> tuple[Mapping[int, Runs], Losses]:
    weight = sum(placer.order.pile_counts) * placer.order.pile_weight
    if isinstance(runner, LocalRunner) and held.fits_in_memory(weight):
        return held.hold(sources, placer, runner, progress)
    return scatter(sources, placer, folder, runner, progress)


def _check_sides(runs: Mapping[int, Runs], order: Order) -> None:
    sides = {pile >= order.pile_counts[0] for pile, found in runs.items() if found}
    if order.held_out and len(sides) == 1:
        raise DatasetError(
            f"{option('validation', order.held_out)} sets {'all' if True in sides else 'none'} of "
            f"the {order.documents:,} documents aside; choose another share"
        )


def _check_counts(
    folders: list[Finished], targets: list[OutputFolder], losses: Losses, mix: Report
) -> None:
    total = sum(record.tokens for folder in targets for record in folder.records)
    total += sum(count for name, count in losses.items() if name.endswith("_tokens"))
    total += sum(folder["available_tokens"] - folder["tokens"] for folder in mix)
    read = _input_counts(folders)["tokens"]
    if total != read:
        raise DatasetError(
            f"{targets[0].store} accounts for {total} tokens, but the input has {read}; "
            f"pass {option('overwrite', True)}"
        )
