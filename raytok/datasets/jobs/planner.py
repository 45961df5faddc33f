"""Makes a job's plan, on a runner or in this process, and says whether the job needs a pool."""

from functools import partial

from raytok.core.core import Core
from raytok.datasets.locations import InputFile
from raytok.datasets.options import JobOptions
from raytok.datasets.plan.shards import Plan, make_plan, survey
from raytok.datasets.readers.reader import BATCH_BYTES, Survey
from raytok.datasets.runner import LocalRunner, Runner, Task
from raytok.datasets.shard.tasks import ShardContext, seconds_per_byte
from raytok.settings import MIB
from raytok.training.recipe import Recipe

MAX_SURVEY_TASKS = 256
MAX_TIMED_BYTES = 4 << 30
"""No process gets through more in seconds, and even surveying it is work for a pool."""
MAX_QUICK_REMOTE_BYTES = 64 * MIB
"""Timing a remote input would download its start twice, so its size decides."""


class Planner:
    def __init__(
        self, files: list[InputFile], recipe: Recipe[JobOptions], first_shard: int = 0
    ) -> None:
        self._files, self._recipe, self._first_shard = files, recipe, first_shard
        self._plan: Plan | None = None

    def plan(self, runner: Runner) -> Plan:
        if self._plan is None:
            files, options = self._files, self._recipe.options
            step = max(-(-len(files) // MAX_SURVEY_TASKS), 1)
            groups = [files[start : start + step] for start in range(0, len(files), step)]
            tasks = [
                Task(group[0].name, partial(_survey_on, files=group, options=options), 0, index)
                for index, group in enumerate(groups)
            ]
            results = dict(runner.run(tasks))
            surveys = [found for index in sorted(results) for found in results[index]]
            self._plan = make_plan(surveys, options, self._first_shard)
        return self._plan

    def is_quicker_than(self, seconds: float, core: Core) -> bool:
        """In this process, going by the first rows: chats take far longer than plain text."""
        size = sum(file.size for file in self._files)
        if any(file.is_read_once for file in self._files):
            return size <= MAX_QUICK_REMOTE_BYTES
        if size > MAX_TIMED_BYTES:
            return False
        plan = self.plan(LocalRunner(core, core.settings.threads))
        if plan.nbytes <= 2 * BATCH_BYTES:
            return True
        context = ShardContext(self._recipe, plan.kept)
        return plan.nbytes * seconds_per_byte(core, context, plan.shards[0]) < seconds


def _survey_on(core: Core, files: list[InputFile], options: JobOptions) -> list[Survey]:
    return survey(files, options)
