"""Remembers, across a worker's restarts, which requests it was running when it died.

Ray resends a request for as long as its worker keeps dying. So a request that was there for one
crash is rerun alone, and one that was there for two fails.
"""

import mmap
import os
import tempfile
from array import array
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from raytok.pool.worker.batcher import MAX_BATCH_ITEMS

MAX_CRASHES = 2

_LOG_ENTRIES = 8 * MAX_BATCH_ITEMS


class CrashRecord:
    """A mapped file of request ids: how many are running, those, and then the log of past crashes.

    The page cache outlives the process, so noting a batch costs no system call.
    """

    def __init__(self, worker_id: str) -> None:
        self._path = Path(tempfile.gettempdir(), f"raytok-{worker_id}")
        size = 8 * (1 + MAX_BATCH_ITEMS + _LOG_ENTRIES)
        with open(
            os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "r+b"
        ) as file:
            file.truncate(size)
            self._ids = memoryview(mmap.mmap(file.fileno(), size)).cast("Q")
        log = self._ids[1 + MAX_BATCH_ITEMS :]
        interrupted = self._ids[1 : 1 + self._ids[0]]
        log[:] = array("Q", [*interrupted, *log][:_LOG_ENTRIES])
        self.running(())
        self._crashes = Counter(filter(None, log))

    def count(self, request_id: int) -> int:
        return self._crashes.get(request_id, 0)

    def running(self, request_ids: Sequence[int]) -> None:
        self._ids[: 1 + len(request_ids)] = array("Q", [len(request_ids), *request_ids])

    def remove(self) -> None:
        self._path.unlink(missing_ok=True)
