"""Divides the input into shards. The plan depends only on the files and the options."""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import pyarrow as pa

from raytok.datasets.backlog import Task
from raytok.datasets.locations import InputFile, cause_of
from raytok.datasets.options import JobOptions
from raytok.datasets.readers import reader_of
from raytok.datasets.readers.jsonl import JSONL
from raytok.datasets.readers.reader import STREAM, Slice, Survey
from raytok.datasets.records import ShardId
from raytok.datasets.runner import Runner, run_each
from raytok.errors import DatasetError, InputError, RaytokError, message_of

MAX_FILES_PER_SHARD = 4096
MAX_SURVEY_TASKS = 256
NO_ROWS = "the input has no rows; check that its files were written in full"

Types = dict[str, pa.DataType]
"""The types of the kept columns that some rows have."""


@dataclass(frozen=True)
class Shard:
    id: ShardId
    slices: tuple[Slice, ...]

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.slices)

    @property
    def is_stream(self) -> bool:
        """A stream stands for as many shards as reading it will show."""
        return self.slices[0].origin == STREAM

    @property
    def chain(self) -> Hashable:
        """Shards that have the same chain are read fastest by one worker, in order."""
        last = self.slices[-1]
        return None if last.origin in (None, STREAM) else (last.file, last.origin)


@dataclass(frozen=True)
class Plan:
    shards: list[Shard]
    types: list[Types]
    """What the survey found in each file."""

    @property
    def nbytes(self) -> int:
        return sum(shard.nbytes for shard in self.shards)

    @property
    def bounds(self) -> list[list[tuple[int, int]]]:
        return [[(part.start, part.stop) for part in shard.slices] for shard in self.shards]


def make_plan(
    runner: Runner, files: Sequence[InputFile], options: JobOptions, first_number: int = 0
) -> Plan:
    """Has the runner look at each file, and groups their slices into numbered shards."""
    step = max(math.ceil(len(files) / MAX_SURVEY_TASKS), 1)
    batches = [files[start : start + step] for start in range(0, len(files), step)]
    tasks = [Task(each[0].name, partial(_survey, files=each, options=options)) for each in batches]
    surveys = [survey for found in run_each(runner, tasks) for survey in found]
    slices = (part for survey in surveys for part in survey.slices)
    groups = enumerate(grouped(slices, options.shard_bytes), first_number)
    shards = [Shard(ShardId(number), group) for number, group in groups]
    if files and not (shards and any(file.size for file in files)):
        raise DatasetError(NO_ROWS)
    return Plan(shards, [survey.kept_types for survey in surveys])


def _survey(_: object, files: Sequence[InputFile], options: JobOptions) -> list[Survey]:
    surveys, needs_a_sample = [], bool(options.keep)
    for file in files:
        with reading(file):
            survey = reader_of(file).survey(file, options)
            if needs_a_sample and file.format == "jsonl":
                survey, needs_a_sample = Survey(survey.slices, JSONL.sample(file, options)), False
        surveys.append(survey)
    return surveys


def grouped(slices: Iterable[Slice], shard_bytes: int) -> Iterator[tuple[Slice, ...]]:
    """Gathers consecutive slices up to `shard_bytes`. A stream is grouped only with streams."""
    group: list[Slice] = []
    room = shard_bytes
    for part in slices:
        if group and (part.nbytes > room or (part.origin == STREAM) != (group[0].origin == STREAM)):
            yield tuple(group)
            group, room = [], shard_bytes
        group.append(part)
        room -= part.nbytes
        if room < 0 or len(group) == MAX_FILES_PER_SHARD:
            yield tuple(group)
            group, room = [], shard_bytes
    if group:
        yield tuple(group)


@contextmanager
def reading(file: InputFile) -> Iterator[None]:
    """Puts the file's name into any error."""
    try:
        yield
    except InputError as error:
        raise DatasetError(f"{file.name}: {message_of(error)}") from None
    except (RaytokError, MemoryError):
        raise
    except Exception as error:  # each decompressor has errors of its own
        cause = "Truncated: " * isinstance(error, EOFError) + cause_of(error, file.root)
        raise DatasetError(f"{file.name}: cannot be read as {file.format}: {cause}") from None


@contextmanager
def reading_unchanged(file: InputFile) -> Iterator[None]:
    """Does what `reading` does, and then checks that the file is still what was planned."""

    def check() -> None:
        if file.has_changed():
            raise InputError(
                "it was changed or removed while the job ran; once it is final, run the job again"
            )

    with reading(file):
        try:
            yield
        except Exception:
            check()  # which is then the cause
            raise
        check()
