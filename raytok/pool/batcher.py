"""Self-clocked batching: whatever queued while the last batch ran is the next batch.

There is no timer and no engine thread. A caller that finds the engine idle runs the batch itself,
for everyone in it, so a lone request pays for no hand-over.
"""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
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


class Batcher:
    def __init__(self, run: Callable[[list[Work]], Sequence[Any]], max_batch_bytes: int) -> None:
        """`run` gives each item's result, which is never None."""
        self._run, self._max_batch_bytes = run, max_batch_bytes
        self._queue: deque[Work] = deque()
        self._changed = threading.Condition(threading.Lock())
        self._busy = False

    def complete(self, items: Sequence[Work]) -> None:
        """Returns when each has its result."""
        with self._changed:
            self._queue += items
            for item in items:
                while item.result is None:
                    if self._busy:
                        self._changed.wait()
                    else:
                        self._lead()

    def cancel(self, work_id: int) -> None:
        with self._changed:
            for item in [item for item in self._queue if item.id == work_id]:
                self._queue.remove(item)
                item.result = Cancelled("the request was cancelled")
            self._changed.notify_all()

    def _lead(self) -> None:
        batch = [self._queue.popleft()]
        room = 0 if batch[0].alone else self._max_batch_bytes - batch[0].nbytes
        while self._queue and len(batch) < MAX_BATCH_ITEMS:
            if self._queue[0].alone or self._queue[0].nbytes >= room:
                break
            batch.append(self._queue.popleft())
            room -= batch[-1].nbytes
        self._busy = True
        self._changed.release()
        try:
            results = self._run(batch)
        except BaseException as error:  # those who wait must hear of it too
            results = [error] * len(batch)
        self._changed.acquire()
        for item, result in zip(batch, results, strict=True):
            item.result = result
        self._busy = False
        self._changed.notify_all()
