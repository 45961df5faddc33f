"""Divides the input into shards. The plan depends only on the files and the options."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce

import pyarrow as pa

from raytok.datasets.locations import InputFile, cause_of
from raytok.datasets.options import JobOptions
from raytok.datasets.readers import reader_of
from raytok.datasets.readers.kept import unify
from raytok.datasets.readers.reader import Slice, Survey
from raytok.errors import DatasetError, InputError, RaytokError

MAX_FILES_PER_SHARD = 4096


@dataclass(frozen=True)
class Shard:
    name: str
    slices: tuple[Slice, ...]

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.slices)

    @property
    def chain(self) -> Hashable:
        """Shards with the same chain are read fastest by one worker, in order."""
        last = self.slices[-1]
        return self.name if last.origin is None else (last.file, last.origin)


@dataclass(frozen=True)
class Plan:
    shards: list[Shard]
    kept: pa.Schema

    @property
    def nbytes(self) -> int:
        return sum(shard.nbytes for shard in self.shards)


@contextmanager
def reading(file: InputFile) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise DatasetError(f"{file.name}: {error}") from None
    except (RaytokError, MemoryError):
        raise
    except Exception as error:  # each decompressor has errors of its own
        cause = "Truncated: " * isinstance(error, EOFError) + cause_of(error, file.root)
        raise DatasetError(f"{file.name}: cannot be read as {file.format}: {cause}") from None


def survey(files: Sequence[InputFile], options: JobOptions) -> list[Survey]:
    surveys = []
    for file in files:
        with reading(file):
            surveys.append(reader_of(file).survey(file, options))
    return surveys


def part_names(count: int, first: int = 0) -> list[str]:
    digits = max(5, len(str(first + count - 1)))  # so that names sort as numbers do
    return [f"part-{number:0{digits}}" for number in range(first, first + count)]


def make_plan(surveys: Sequence[Survey], options: JobOptions, first: int = 0) -> Plan:
    """`first` is the number of the first shard."""
    groups: list[list[Slice]] = []
    room = 0
    for part in (part for found in surveys for part in found.slices):
        if not groups or part.nbytes > room or len(groups[-1]) == MAX_FILES_PER_SHARD:
            groups.append([])
            room = options.shard_bytes
        groups[-1].append(part)
        room -= part.nbytes
    shards = list(map(Shard, part_names(len(groups), first), map(tuple, groups)))

    kept = {
        name: reduce(unify, (found.kept_types.get(name, pa.null()) for found in surveys), pa.null())
        for name in options.keep
    }
    for name in kept if shards else ():
        if not any(name in found.kept_types for found in surveys):
            raise DatasetError(f'no row has the column "{name}"; check its name')
    return Plan(shards, pa.schema(kept))
