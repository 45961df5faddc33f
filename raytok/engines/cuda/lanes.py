"""An engine's lanes, and the host threads that keep them busy.

Each job in flight has a host thread, which fills its lane's pinned buffer, waits for the card and
moves the result out. So both host copies, both transfers and the kernels all overlap.
"""

import queue
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

from raytok.engines.cuda.lane import Lane
from raytok.errors import EngineError

T = TypeVar("T")


class Lanes:
    def __init__(self, lanes: Sequence[Lane]) -> None:
        self.all = lanes
        self.broken = False
        """The CUDA context has failed for good. Only a new process can use the card again."""
        self._idle: queue.LifoQueue[Lane] = queue.LifoQueue()  # the last lane used is in cache
        for lane in lanes:
            self._idle.put(lane)
        self._threads = ThreadPoolExecutor(len(lanes), "raytok-lane")

    def map(self, run: Callable[[Lane, int], T], jobs: int) -> list[T]:
        """`run` gets a lane and the number of a job."""
        if self.broken:
            raise EngineError("its CUDA context is broken")

        if jobs == 1:
            return [self._run_on(self._idle.get(), run, 0)]
        # Lanes are taken here, in order, so a job never holds one that an earlier job needs.
        futures = [
            self._threads.submit(self._run_on, self._idle.get(), run, i) for i in range(jobs)
        ]
        wait(futures)
        return [future.result() for future in futures]

    def _run_on(self, lane: Lane, run: Callable[[Lane, int], T], index: int) -> T:
        try:
            return run(lane, index)
        except BaseException:
            try:
                lane.stream.wait()  # its buffers must be at rest before the next job
            except Exception:
                self.broken = True
            raise
        finally:
            self._idle.put(lane)
