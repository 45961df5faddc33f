"""Cuts a *stream* into shards while it is read: files in which no row can be found by seeking.

The threads of a process take turns at one cursor, and each leaves with a shard's text. So a
compressed file is read once, and every core encodes some of it.
"""

import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache, partial
from itertools import count
from typing import Any, cast

from raytok.datasets.backlog import Streamed, Task
from raytok.datasets.options import JobOptions
from raytok.datasets.plan.shards import LIKELY_COMPRESSION, Shard, grouped, reading_unchanged
from raytok.datasets.readers import reader_of
from raytok.datasets.readers.lines import LineReader, TextStream
from raytok.datasets.readers.reader import Slice

Work = Callable[..., Any]
"""Of a worker's `Core`, and the keyword `shard`."""

_MAX_CURSORS_IN_A_WORKER = 4


def shard_name(stream: str, number: int) -> str:
    return f"{stream}-{number}"


def shards_of(planned: Shard, options: JobOptions) -> Iterator[Shard]:
    """A stream's, or else itself."""
    if not planned.is_stream:
        return iter([planned])
    groups = enumerate(grouped(_slices(planned, options), options.shard_bytes))
    return (Shard(shard_name(planned.name, number), group) for number, group in groups)


def _slices(stream: Shard, options: JobOptions) -> Iterator[Slice]:
    later = stream.nbytes
    for file in (whole.file for whole in stream.slices):
        later -= file.size
        with reading_unchanged(file):
            text = TextStream(file, options, is_taped=True)
            for part in cast(LineReader, reader_of(file)).slices(text, options):
                yield replace(part, bytes_left=later + text.stored_bytes_left)


def task_of(planned: Shard, work: Work, options: JobOptions, done: frozenset[int]) -> Task:
    """`done` are the numbers of a stream's shards that need no work."""
    file = planned.slices[0].file
    if not planned.is_stream:
        run = partial(work, shard=planned)
        return Task(planned.name, run, planned.nbytes, planned.chain, is_remote=bool(file.root))
    cursor = _Cursor(planned, options, done, os.urandom(8))
    numbers = (number for number in count() if number not in done)
    half = planned.nbytes * (LIKELY_COMPRESSION if file.compression else 1) // 2

    def following() -> Task:
        run = partial(cursor.run, number=(number := next(numbers)), work=work)
        invites_help = not file.root and number * options.shard_bytes < half
        name = shard_name(planned.name, number)
        return Task(name, run, planned.nbytes, planned.name, following, invites_help)

    return following()


class _Cursor:
    def __init__(
        self, stream: Shard, options: JobOptions, done: frozenset[int], token: bytes
    ) -> None:
        self._stream, self._options, self._done, self._token = stream, options, done, token
        self._lock, self._error = threading.Lock(), cast(Exception | None, None)
        self._shards, self._count = shards_of(stream, options), 0
        self._ready: dict[int, Shard] = {}
        """Those that were passed on the way to a later one, whose thread came first."""
        self.is_a_copy = False

    def __reduce__(self) -> tuple[Any, ...]:
        return _copy_in_this_process, (self._stream, self._options, self._done, self._token)

    def run(self, core: Any, number: int, work: Work) -> Streamed:
        with self._lock:
            shard, passed = self._take(number), self._count
        if shard is None:
            return Streamed(self._stream.name, passed, 0, None)
        return Streamed(
            self._stream.name, number, shard.slices[-1].bytes_left, work(core, shard=shard)
        )

    def _take(self, number: int) -> Shard | None:
        if number < self._count and number not in self._ready:
            self._shards, self._count = shards_of(self._stream, self._options), 0
        while self._count <= number and not self._error:
            try:
                shard = next(self._shards)
            except StopIteration:
                return None
            except Exception as error:  # it ends the generator, which must not look like the end
                self._error = error
                break
            if self._count not in self._done:
                self._ready[self._count] = shard
            if self.is_a_copy and len(self._ready) > 2:  # other workers have had them
                del self._ready[next(iter(self._ready))]
            self._count += 1
        if self._error and number not in self._ready:
            raise self._error
        return self._ready.pop(number)


@lru_cache(_MAX_CURSORS_IN_A_WORKER)
def _copy_in_this_process(*arguments: Any) -> _Cursor:
    (cursor := _Cursor(*arguments)).is_a_copy = True
    return cursor
