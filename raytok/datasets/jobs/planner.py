"""Makes a job's plan, with a runner's help."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from raytok.datasets.backlog import Task
from raytok.datasets.locations import InputFile
from raytok.datasets.options import JobOptions
from raytok.datasets.plan.shards import Plan, make_plan, survey
from raytok.datasets.readers.kept import WrongGuess
from raytok.datasets.readers.reader import Survey
from raytok.datasets.runner import Runner

MAX_SURVEY_TASKS = 256

Result = TypeVar("Result")


def plan_on(
    runner: Runner, files: list[InputFile], options: JobOptions, streams: bool, first: int = 0
) -> Plan:
    """Without `streams`, every file is read through first. `first` is the first part's number."""
    step = max(-(-len(files) // MAX_SURVEY_TASKS), 1)
    groups = [files[start : start + step] for start in range(0, len(files), step)]
    look = partial(_survey_on, options=options, streams=streams)
    tasks = [Task(g[0].name, partial(look, files=g), 0, n) for n, g in enumerate(groups)]
    results = dict(runner.run(tasks))
    surveys = [found for index in sorted(results) for found in results[index]]
    return make_plan(surveys, options, streams, first)


def _survey_on(
    _: object, files: list[InputFile], options: JobOptions, streams: bool
) -> list[Survey]:
    return survey(files, options, streams)


def streaming_if_possible(run: Callable[[bool], Result]) -> Result:
    """`run(streams)`, and once more without if a kept field's type is not what it first seemed."""
    try:
        return run(True)
    except WrongGuess:
        return run(False)
