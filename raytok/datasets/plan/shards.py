"""Divides the input into shards. The plan depends only on the files and the options."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import reduce

import pyarrow as pa

from raytok.datasets.locations import InputFile, cause_of
from raytok.datasets.options import JobOptions
from raytok.datasets.readers import reader_of
from raytok.datasets.readers.jsonl import JSONL
from raytok.datasets.readers.kept import WrongGuess, unify
from raytok.datasets.readers.reader import STREAM, Slice, Survey
from raytok.errors import DatasetError, InputError, RaytokError
from raytok.options import option

MAX_FILES_PER_SHARD = 4096
LIKELY_COMPRESSION = 4


@dataclass(frozen=True)
class Shard:
    name: str
    slices: tuple[Slice, ...]

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.slices)

    @property
    def is_stream(self) -> bool:
        """Then it stands for as many shards as reading it will show."""
        return self.slices[0].origin == STREAM

    @property
    def chain(self) -> Hashable:
        """Shards with the same chain are read fastest by one worker, in order."""
        last = self.slices[-1]
        return self.name if last.origin is None else (last.file, last.origin)


@dataclass(frozen=True)
class Plan:
    shards: list[Shard]
    kept: pa.Schema
    guesses_kept: bool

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


@contextmanager
def reading_unchanged(file: InputFile) -> Iterator[None]:
    def check() -> None:
        if file.has_changed():
            raise InputError(
                "it was changed or removed while the job ran; once it is final, start again with "
                + option("overwrite", True)
            )

    with reading(file):
        try:
            yield
        except Exception:
            check()  # which is then the cause
            raise
        check()


def survey(files: Sequence[InputFile], options: JobOptions, streams: bool) -> list[Survey]:
    """With `streams`, the types of kept fields are guessed from the first file of JSON."""
    surveys, samples = [], streams and options.keep
    for file in files:
        with reading(file):
            found = reader_of(file).survey(file, options, streams)
            if samples and file.format == "jsonl":
                found, samples = replace(found, kept_types=JSONL.sample(file, options)), False
        surveys.append(found)
    return surveys


def part_names(count: int, first: int = 0, spare: int = 0) -> list[str]:
    digits = max(5, len(str(first + count + spare - 1)))  # so that names sort as numbers do
    return [f"part-{number:0{digits}}" for number in range(first, first + count)]


def grouped(slices: Iterable[Slice], shard_bytes: int) -> Iterator[tuple[Slice, ...]]:
    group: list[Slice] = []
    room = shard_bytes
    for part in slices:
        if group and (part.nbytes > room or (part.origin == STREAM) != (group[0].origin == STREAM)):
            yield tuple(group)
            group, room = [], shard_bytes
        group.append(part)
        if (room := room - part.nbytes) < 0 or len(group) == MAX_FILES_PER_SHARD:
            yield tuple(group)
            group, room = [], shard_bytes
    if group:
        yield tuple(group)


def make_plan(
    surveys: Sequence[Survey], options: JobOptions, streams: bool, first: int = 0
) -> Plan:
    """`first` is the number of the first shard."""
    slices = [part for found in surveys for part in found.slices]
    groups = list(grouped(slices, options.shard_bytes))
    streamed = sum(part.nbytes for part in slices if part.origin == STREAM)
    spare = LIKELY_COMPRESSION**2 * streamed // options.shard_bytes
    shards = list(map(Shard, part_names(len(groups), first, spare), groups))

    kept = {
        name: reduce(unify, (found.kept_types.get(name, pa.null()) for found in surveys), pa.null())
        for name in options.keep
    }
    guesses = streams and bool(kept) and any(part.file.format == "jsonl" for part in slices)
    for name in kept if shards else ():
        if not any(name in found.kept_types for found in surveys):
            error = WrongGuess if guesses else DatasetError
            raise error(f'no row has the column "{name}"; check its name')
    return Plan(shards, pa.schema(kept), guesses)
