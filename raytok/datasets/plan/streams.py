"""Makes tasks of a plan, and cuts each *stream* into shards while it is read.

A stream is a run of files in which no row can be found by seeking, as in compressed or CSV files.
The threads of a process take turns at one cursor, and each leaves with a shard's text. So such a
file is read once, and every core encodes some of it.
"""

import os
import threading
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import lru_cache, partial
from itertools import count
from typing import Any, cast

from raytok.datasets.backlog import Streamed, Task
from raytok.datasets.options import JobOptions
from raytok.datasets.plan.shards import Shard, grouped, reading_unchanged
from raytok.datasets.readers import reader_of
from raytok.datasets.readers.lines import LineReader, TextStream
from raytok.datasets.readers.reader import Slice
from raytok.datasets.records import End, ShardId

LIKELY_COMPRESSION = 4

Work = Callable[..., Any]
"""It is called with a worker's `Core`, and the keyword `shard`."""

_MAX_CURSORS_IN_A_WORKER = 4
_MAX_PASSED_SHARDS = 2


def shards_of(planned: Shard, options: JobOptions) -> Iterator[Shard]:
    """Gives the shards of a stream, each with its text. Any other shard gives itself."""
    if not planned.is_stream:
        return iter([planned])
    groups = enumerate(grouped(_slices(planned, options), options.shard_bytes))
    return (Shard(ShardId(planned.id.number, cut), group) for cut, group in groups)


def _slices(stream: Shard, options: JobOptions) -> Iterator[Slice]:
    later = stream.nbytes
    for file in (whole.file for whole in stream.slices):
        later -= file.size
        with reading_unchanged(file):
            text = TextStream(file, options, is_taped=True)
            for part in cast(LineReader, reader_of(file)).slices(text, options):
                yield replace(part, bytes_left=later + text.stored_bytes_left)


def task_of(planned: Shard, work: Work, options: JobOptions, done: Collection[int] = ()) -> Task:
    """Returns a shard's task, or the first of a stream's, which pass over the cuts in `done`. A
    stream's last result is an `End`."""
    file = planned.slices[0].file
    if not planned.is_stream:
        run = partial(work, shard=planned)
        return Task(planned.id.name, run, planned.nbytes, planned.chain, is_remote=file.is_remote)
    cursor = _Cursor(planned, options, frozenset(done), os.urandom(8))
    cuts = (cut for cut in count() if cut not in done)
    half = planned.nbytes * (LIKELY_COMPRESSION if file.compression else 1) // 2

    def following() -> Task:
        cut = next(cuts)
        name, run = ShardId(planned.id.number, cut).name, partial(cursor.run, cut=cut, work=work)
        invites_help = not file.is_remote and cut * options.shard_bytes < half
        return Task(name, run, planned.nbytes, following=following, invites_help=invites_help)

    return following()


class _Cursor:
    """Reads a stream for the tasks of one process. Its `token` tells it from another run's."""

    def __init__(
        self, stream: Shard, options: JobOptions, done: frozenset[int], token: bytes
    ) -> None:
        self._stream, self._options, self._done, self._token = stream, options, done, token
        self._lock = threading.Lock()
        self._error: Exception | None = None
        self._shards, self._cuts = shards_of(stream, options), 0
        self._passed: dict[int, Shard] = {}
        """The shards that were passed on the way to a later one, whose thread came first."""
        self.is_a_copy = False

    def __reduce__(self) -> tuple[Any, ...]:
        return _copy_in_this_process, (self._stream, self._options, self._done, self._token)

    def run(self, core: Any, cut: int, work: Work) -> Streamed:
        with self._lock:
            shard = self._take(cut)
            if shard is None:
                return Streamed(End(self._stream.id.number, self._cuts), 0, is_end=True)
        return Streamed(work(core, shard=shard), shard.slices[-1].bytes_left)

    def _take(self, cut: int) -> Shard | None:
        if cut < self._cuts and cut not in self._passed:
            self._shards, self._cuts = shards_of(self._stream, self._options), 0
        while self._cuts <= cut and not self._error:
            try:
                shard = next(self._shards)
            except StopIteration:
                return None
            except Exception as error:  # it ends the generator, which must not look like the end
                self._error = error
                break
            if self._cuts not in self._done:
                self._passed[self._cuts] = shard
            if self.is_a_copy and len(self._passed) > _MAX_PASSED_SHARDS:
                del self._passed[next(iter(self._passed))]  # another worker has had it
            self._cuts += 1
        if self._error and cut not in self._passed:
            raise self._error
        return self._passed.pop(cut)


@lru_cache(_MAX_CURSORS_IN_A_WORKER)
def _copy_in_this_process(*arguments: Any) -> _Cursor:
    cursor = _Cursor(*arguments)
    cursor.is_a_copy = True
    return cursor
