"""What a mix must know of every document before it can choose any. That takes a pass of its own.

Workers measure and hash the documents. The driver keeps the results in temporary files, and works
on one part or one range of hashes at a time, so its memory does not grow with the input.
"""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from tempfile import TemporaryFile
from typing import IO, Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from raytok.datasets.backlog import Task
from raytok.datasets.jobs.pack.sources import Placer, Source
from raytok.datasets.runner import Progress, Runner, run_all

TRAINING, VALIDATION, DROPPED, DUPLICATE = range(4)

DOCUMENTS_PER_RANGE = 1 << 20
MAX_RANGES = 512
"""Each is an open file."""

_ENTRY = np.dtype([("length", np.int64), ("fate", np.uint8)])

Entries = NDArray[Any]
"""Each document's `length` once it is cut, and its `fate`."""


def make_index(
    sources: Sequence[Source], placer: Placer, runner: Runner, progress: Progress | None
) -> Entries:
    count = placer.order.documents
    with ExitStack() as files:
        index = np.memmap(files.enter_context(TemporaryFile()), _ENTRY, "w+", shape=count + 1)
        wanted = min(count // DOCUMENTS_PER_RANGE + 1, MAX_RANGES) * placer.options.dedup
        ranges = [files.enter_context(TemporaryFile()) for _ in range(wanted)]

        def take(result: tuple[int, Entries, NDArray[np.uint64]]) -> None:
            first, entries, hashes = result
            index[first : first + len(entries)] = entries
            if ranges:
                numbers = np.arange(first, first + len(entries), dtype=np.uint64)
                _deal(np.column_stack([hashes, numbers])[entries["fate"] != DROPPED], ranges)

        measure = partial(_measure, placer=placer)
        tasks = [
            Task(f"index-{n}", partial(measure, source=source), 4 * source.weight)
            for n, source in enumerate(sources)
        ]
        run_all(runner, tasks, take, progress)
        for file in ranges:
            index["fate"][_later_copies(file)] = DUPLICATE
    return index


def _measure(_: object, placer: Placer, source: Source) -> tuple[int, Entries, NDArray[np.uint64]]:
    entries, done, digests = np.zeros(source.documents, _ENTRY), 0, list[bytes]()
    for batch in source.read():
        rows, are_kept = placer.cut(batch, Counter())
        own = entries[done : done + len(rows)]
        done += len(rows)
        own["length"] = np.diff(rows.offsets)
        own["fate"] = np.where(are_kept, placer.order.are_held_out(batch[0]) * VALIDATION, DROPPED)
        if placer.options.dedup:
            digests += (xxhash.xxh3_128_digest(ids.data) for ids in batch[0])
    hashes = np.frombuffer(b"".join(digests), np.uint64).reshape(-1, 2)
    return source.documents_before, entries[:done], hashes


def _deal(records: NDArray[np.uint64], files: Sequence[IO[bytes]]) -> None:
    """A record is the two halves of a hash, and a document's number."""
    ranges = records[:, 0] % len(files)
    order = np.argsort(ranges)
    bounds = np.searchsorted(ranges[order], np.arange(1, len(files)))
    for file, own in zip(files, np.split(records[order], bounds), strict=True):
        file.write(own.tobytes())


def _later_copies(file: IO[bytes]) -> NDArray[np.uint64]:
    file.seek(0)
    records = np.frombuffer(file.read(), np.uint64).reshape(-1, 3)
    records = records[np.lexsort(records.T[::-1])]
    return np.asarray(records[1:, 2][(records[1:, :2] == records[:-1, :2]).all(axis=1)])
