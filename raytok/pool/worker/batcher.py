"""Self-clocked batching: whatever queued while the last batch ran is the next batch.

There is no timer. A request that finds the worker idle runs at once on its caller's thread. All
others run on the batcher's own, so that no caller is kept from returning its result.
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
    request: Any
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
        self._is_running = False

    def complete(self, item: Work) -> Any:
        with self._lock:
            was_running, self._is_running = self._is_running, True
            if was_running:
                item.pending.acquire()
                self._queue.append(item)
        if was_running:
            with item.pending:
                return item.result
        [result] = self._results([item])
        if batch := self._next_batch():
            self._thread.submit(self._drain, batch)
        return result

    def cancel(self, work_id: int) -> None:
        with self._lock:
            for item in [item for item in self._queue if item.id == work_id]:
                self._queue.remove(item)
                item.finish(Cancelled("the request was cancelled"))

    def _drain(self, batch: list[Work]) -> None:
        while batch:
            for item, result in zip(batch, self._results(batch), strict=True):
                item.finish(result)
            batch = self._next_batch()

    def _results(self, batch: list[Work]) -> Sequence[Any]:
        try:
            return self._run(batch)
        except BaseException as error:  # those who wait must hear of it
            return [error] * len(batch)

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
            self._is_running = bool(batch)
        return batch
