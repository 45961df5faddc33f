"""Self-clocked batching: whatever queued while the last batch ran is the next batch.

There is no timer. Callers come on many threads, but one thread runs every batch, so that none
of them is kept from returning its own result.
"""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import Any

from raytok.errors import Cancelled

MAX_BATCH_ITEMS = 256


@dataclass(eq=False, slots=True)
class Work:
    id: int
    nbytes: int
    payload: Any
    alone: bool = False
    result: Any = None
    """An exception, if it failed."""
    pending: threading.Lock = field(default_factory=threading.Lock)
    """Held until there is a result. A condition would wake every waiting caller for each batch."""

    def finish(self, result: Any) -> None:
        self.result = result
        self.pending.release()


class Batcher:
    def __init__(
        self, run: Callable[[list[Work]], Sequence[Any]], max_batch_bytes: int, thread: Executor
    ) -> None:
        """`run` gives each item's result. `thread` has a single thread."""
        self._run, self._max_batch_bytes, self._thread = run, max_batch_bytes, thread
        self._queue: deque[Work] = deque()
        self._lock = threading.Lock()

    def complete(self, item: Work) -> Any:
        item.pending.acquire()
        with self._lock:
            self._queue.append(item)
        self._thread.submit(self._drain)
        with item.pending:
            return item.result

    def cancel(self, work_id: int) -> None:
        with self._lock:
            for item in [item for item in self._queue if item.id == work_id]:
                self._queue.remove(item)
                item.finish(Cancelled("the request was cancelled"))

    def _drain(self) -> None:
        while batch := self._next_batch():
            try:
                results = self._run(batch)
            except BaseException as error:  # those who wait must hear of it
                results = [error] * len(batch)
            for item, result in zip(batch, results, strict=True):
                item.finish(result)

    def _next_batch(self) -> list[Work]:
        batch: list[Work] = []
        room = self._max_batch_bytes
        with self._lock:
            while self._queue and len(batch) < MAX_BATCH_ITEMS:
                item = self._queue[0]
                if batch and (item.alone or batch[0].alone or item.nbytes > room):
                    break
                batch.append(self._queue.popleft())
                room -= item.nbytes
        return batch
