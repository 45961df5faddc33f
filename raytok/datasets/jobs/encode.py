"""The file job from start to end. Where its work runs is up to a `Runner`."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterable
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from raytok.datasets.backlog import Task
from raytok.datasets.jobs.planner import plan_on, streaming_if_possible
from raytok.datasets.jobs.rejected import rejected_rows
from raytok.datasets.jobs.upgrade import check_older_rows, restated
from raytok.datasets.locations import Location
from raytok.datasets.options import JobOptions
from raytok.datasets.output import manifest
from raytok.datasets.output.folder import REJECTED, OutputFolder
from raytok.datasets.output.numbering import Numbering
from raytok.datasets.output.store import store_at
from raytok.datasets.plan.appending import divide_inputs, pinned_revisions, with_earlier_types
from raytok.datasets.plan.inputs import expand
from raytok.datasets.plan.shards import Plan
from raytok.datasets.plan.streams import task_of
from raytok.datasets.runner import Progress, Runner, run_all
from raytok.datasets.shard.tasks import ShardContext, encode_shard, first_fault
from raytok.engines.options import EncodeOptions
from raytok.errors import DatasetError, SettingsError
from raytok.loading.reference import Reference
from raytok.loading.spec import Spec
from raytok.options import option
from raytok.training.recipe import Recipe

logger = logging.getLogger("raytok")


class Job:
    """Making one checks the arguments and lists the inputs. It writes nothing until `run`."""

    def __init__(
        self,
        spec: Spec,
        reference: Reference,
        inputs: Location | Iterable[Location],
        output: Location,
        options: JobOptions,
        overwrite: bool = False,
        append: bool = False,
    ) -> None:
        if overwrite and append:
            raise SettingsError(
                f"{option('append')} keeps a folder's parts, and {option('overwrite')} does not"
            )
        self._recipe, self._overwrite = Recipe.of(spec, reference, options), overwrite
        self._spec, self._store, self.options = spec, store_at(output), options
        old = None if overwrite else manifest.read_manifest(self._store)
        files = expand(
            inputs, options.input_format, self._store.path, pinned_revisions(old, append)
        )
        files, listed, settled = divide_inputs(files, old, append)
        self._settled = settled.shards if settled else 0
        if not (reads_once := not old or old.reads_once or self._settled > 0):
            files = [replace(file, is_read_once=False) for file in files]
        self.files, self._streams = files, not old or old.streams or settled != old.settled
        self._identity = manifest.new_manifest(
            _describe(spec, reference, self._recipe.for_text), asdict(self._recipe.options),
            inputs=listed, settled=settled, reads_once=reads_once,
        )  # fmt: skip

    def check_folder(self) -> None:
        """Raise now what `run` would raise about the output folder."""
        with self._store.writing(), self._store.locked():
            self._open_folder()

    def run(self, runner: Runner, progress: Progress | None = None) -> dict[str, Any]:
        started = time.perf_counter()
        with self._store.writing(), self._store.locked():
            folder = self._open_folder()
            write = partial(self._write, folder, runner, progress)
            resumed = streaming_if_possible(write) if self._streams else write(False)
            records = folder.records

        new = manifest.add_up(records[self._settled :])
        if new["rejected"] and not new["documents"]:
            raise DatasetError(f"every row is bad; the causes are in {self._store}/{REJECTED}")
        if (new["too_short"] or new["too_long"]) and not new["documents"]:
            raise DatasetError(
                f"no row is left: {new['too_short']:,} are under {option('min_length')}, and "
                f"{new['too_long']:,} over {option('max_length')}"
            )
        if new["unlearned"] and not new["documents"]:
            raise DatasetError(
                f"no row has anything to learn; check {option('column')} and {option('max_length')}"
            )
        if (summary := manifest.add_up(records))["rejected"]:
            logger.warning(f"{summary['rejected']} bad rows are in {self._store}/{REJECTED}")
        engines = {e: n - self._engines_before.get(e, 0) for e, n in runner.engine_bytes().items()}
        return summary | {
            "shards": len(records),
            "resumed_shards": len(resumed),
            "resumed_bytes": sum(record["bytes"] for record in resumed),
            "engines": {engine: nbytes for engine, nbytes in engines.items() if nbytes > 0},
            "seconds": time.perf_counter() - started,
        }

    def _open_folder(self) -> OutputFolder:
        restate = partial(restated, new=self._identity, spec=self._spec)
        return OutputFolder(self._store, self._identity, self._overwrite, restate)

    def _write(
        self, folder: OutputFolder, runner: Runner, progress: Progress | None, streams: bool
    ) -> list[dict[str, Any]]:
        """Returns the records of the shards that were done already."""
        if self._streams and not streams:  # after a wrong guess, no part has the right schema
            folder.is_resumed = False
        plan = plan_on(runner, self.files, self._recipe.options, streams, self._settled)
        if self._settled and len(plan.kept) and folder.old:
            plan = with_earlier_types(plan, self._store, folder.old.shards[0]["files"][0]["name"])
        context = ShardContext.of(self._recipe, plan)
        if folder.has_documents and not folder.is_resumed and plan.shards:
            _try_first_rows(context, plan, runner)
        check_older_rows(folder, folder.staying, self._recipe, self._spec, runner)
        bounds = [(s.name, [(p.start, p.stop) for p in s.slices]) for s in plan.shards]
        finished = folder.begin(manifest.digest(bounds), streams)
        numbering = Numbering(folder, plan, self._settled, finished)
        encode = partial(encode_shard, context=context, drafts=numbering.drafts)
        tasks = [
            task_of(shard, encode, self._recipe.options, frozenset(numbering.done[shard.name]))
            for shard in plan.shards
            if not numbering.is_done(shard.name)
        ]
        self._engines_before = runner.engine_bytes()
        with folder.committing() as commit:
            numbering.release(commit)
            run_all(runner, tasks, partial(numbering.take, commit=commit), progress, plan.nbytes)
        folder.finish(rejected_rows(folder, plan, self._settled))
        return folder.records[: self._settled] + numbering.resumed


def _try_first_rows(context: ShardContext, plan: Plan, runner: Runner) -> None:
    """A mistake in the options must not cost the folder its parts."""
    shard = plan.shards[0]
    task = Task(shard.name, partial(first_fault, context=context, shard=shard), 0, 0)
    [(_, fault)] = runner.run([task])
    if fault:
        raise DatasetError(f"{fault}; every row of the first shard is bad")


def _describe(spec: Spec, reference: Reference, frame: EncodeOptions) -> manifest.TokenizerInfo:
    return manifest.TokenizerInfo(
        spec.name, spec.fingerprint, manifest.digest([spec.chat_templates, spec.named_tokens]),
        reference.id_limit, frame.before, frame.after, spec.overrides,
    )  # fmt: skip
