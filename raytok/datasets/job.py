"""The file job from start to end. Where its work runs is up to a `Runner`."""

from __future__ import annotations

import json
import logging
import os
import time
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import xxhash

from raytok.datasets.inputs import InputFile, expand
from raytok.datasets.options import JobOptions
from raytok.datasets.output import manifest
from raytok.datasets.output.folder import REJECTED, OutputFolder, locked
from raytok.datasets.plan import Plan, make_plan, survey
from raytok.datasets.readers.reader import BATCH_BYTES, Survey
from raytok.datasets.runner import Runner, Task
from raytok.datasets.shard import ShardContext, encode_shard, seconds_per_byte
from raytok.engines.options import EncodeOptions
from raytok.errors import SettingsError
from raytok.frontend.core import Core
from raytok.loading.reference import Reference
from raytok.loading.spec import Spec

logger = logging.getLogger("raytok")

MAX_SURVEY_TASKS = 256
MAX_TIMED_BYTES = 4 << 30
"""No process gets through more in seconds, and even surveying it is work for a pool."""

Location = str | os.PathLike[str]
Progress = Callable[[int, int], None]
"""Called with the bytes done and the bytes in all."""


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
    ) -> None:
        if "://" in os.fspath(output):
            raise SettingsError(f"the output is {output}; it must be a folder on a disk")
        self._output = Path(os.path.abspath(Path(output).expanduser()))
        given = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
        self._files = expand(
            [os.fspath(item) for item in given], options.input_format, str(self._output)
        )
        self._options, self._overwrite = options, overwrite
        self._plan: Plan | None = None

        eod = _eod_ids(options.append_eod, reference)
        others = options.split_special_tokens, options.max_length
        self._for_text = EncodeOptions.of(spec, options.add_special_tokens, *others, eod=eod)
        self._for_chats = EncodeOptions.of(
            spec, False, *others, eod=eod
        )  # the template adds the rest
        self._identity = _identity(spec, reference, self._for_text, options, self._files)

    def is_quicker_than(self, seconds: float, core: Core) -> bool:
        """In this process, going by its first rows: chats take far longer than plain text."""
        if sum(file.size for file in self._files) > MAX_TIMED_BYTES:
            return False
        plan = self._plan = make_plan(survey(self._files, self._options), self._options)
        nbytes = sum(shard.nbytes for shard in plan.shards)
        if nbytes <= 2 * BATCH_BYTES:
            return True
        context = ShardContext(
            self._options, plan.kept, self._for_text, self._for_chats, self._output
        )
        return nbytes * seconds_per_byte(core, context, plan.shards[0]) < seconds

    def check_folder(self) -> None:
        """Raise now what `run` would raise about the output folder."""
        with manifest.writing(self._output), locked(self._output):
            OutputFolder(self._output, self._identity, self._overwrite)

    def run(self, runner: Runner, progress: Progress | None = None) -> dict[str, Any]:
        started, engines_before = time.perf_counter(), runner.engine_bytes()
        with manifest.writing(self._output), locked(self._output):
            folder = OutputFolder(self._output, self._identity, self._overwrite)
            plan = self._plan or self._survey(runner)
            finished = folder.begin(
                _digest([(s.name, [(p.start, p.stop) for p in s.slices]) for s in plan.shards])
            )
            try:
                self._encode(plan, finished, folder, runner, progress or (lambda done, total: None))
            finally:
                folder.abandon()
            records = folder.finish(plan)

        summary: dict[str, Any] = {name: sum(r[name] for r in records) for name in manifest.COUNTS}
        self._warn(summary)
        engines = {e: n - engines_before[e] for e, n in runner.engine_bytes().items()}
        return summary | {
            "shards": len(records),
            "resumed_shards": len(finished),
            "resumed_bytes": sum(r["bytes"] for r in records if r["name"] in finished),
            "engines": {engine: nbytes for engine, nbytes in engines.items() if nbytes > 0},
            "seconds": time.perf_counter() - started,
        }

    def _survey(self, runner: Runner) -> Plan:
        step = -(-len(self._files) // MAX_SURVEY_TASKS)
        groups = [self._files[start : start + step] for start in range(0, len(self._files), step)]
        tasks = [
            Task(files[0].name, partial(_survey_on, files=files, options=self._options), 0, index)
            for index, files in enumerate(groups)
        ]
        results = dict(runner.run(tasks))
        return make_plan([found for i in sorted(results) for found in results[i]], self._options)

    def _encode(
        self,
        plan: Plan,
        finished: set[str],
        folder: OutputFolder,
        runner: Runner,
        progress: Progress,
    ) -> None:
        context = ShardContext(
            self._options, plan.kept, self._for_text, self._for_chats, folder.drafts
        )
        tasks = [
            Task(s.name, partial(encode_shard, context=context, shard=s), s.nbytes, s.chain)
            for s in plan.shards
            if s.name not in finished
        ]
        total = sum(shard.nbytes for shard in plan.shards)
        progress(done := total - sum(task.nbytes for task in tasks), total)
        with closing(runner.run(tasks)) as outcomes:
            for index, outcome in outcomes:
                folder.commit(outcome)
                progress(done := done + tasks[index].nbytes, total)

    def _warn(self, summary: dict[str, Any]) -> None:
        if summary["literal_eods"] and not self._options.split_special_tokens:
            logger.warning(
                f"the documents hold {self._options.append_eod} {summary['literal_eods']} times, "
                "and a trainer will take each for the end of one; pass --split-special-tokens"
            )
        if summary["rejected"]:
            logger.warning(f"{summary['rejected']} bad rows are in {self._output / REJECTED}")


def _survey_on(core: Core, files: list[InputFile], options: JobOptions) -> list[Survey]:
    return survey(files, options)


def _eod_ids(token: str | None, reference: Reference) -> tuple[int, ...]:
    if token is None:
        return ()
    if (token_id := reference.token_id(token)) is None:
        special = [t["content"] for t in reference.layout["added_tokens"] if t["special"]]
        raise SettingsError(
            f"append_eod is {token!r}, which is not a token of {reference.name}; "
            f"its special tokens begin {' '.join(special[:6])}"
        )
    return (token_id,)


def _identity(
    spec: Spec,
    reference: Reference,
    for_text: EncodeOptions,
    options: JobOptions,
    files: list[InputFile],
) -> manifest.Manifest:
    identity = {
        "format_version": manifest.FORMAT_VERSION,
        "tokenizer": {
            "name": spec.name,
            "fingerprint": spec.fingerprint,
            "chat_fingerprint": _digest([spec.chat_templates, spec.named_tokens]),
            "vocabulary_size": reference.id_limit,
            "before": for_text.before,
            "after": for_text.after,
        },
        "options": asdict(options),
        "inputs": [{"name": f.name, "size": f.size, "modified_ns": f.modified_ns} for f in files],
    }
    return dict(json.loads(json.dumps(identity)))  # as it will read back


def _digest(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())
