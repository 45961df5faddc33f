"""Runs a dataset's tasks on the pool's workers, and moves them when a worker fails."""

import time
from collections import Counter, deque
from collections.abc import Generator, Hashable, Iterable, Sequence
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError, TaskCancelledError

from raytok.datasets.runner import Task
from raytok.errors import PoolError, RaytokError
from raytok.pool.client.dispatcher import Dispatcher
from raytok.pool.control.deployment import Fleet
from raytok.pool.intervals import POLL_S, SILENCE_S
from raytok.pool.worker.actor import JOB_SLOTS

MAX_ATTEMPTS = 4
"""A task that has seen this many workers die is taken to be what kills them."""

Slot = tuple[str, int]


class Backlog:
    """The tasks still to start. A slot stays with one chain, so that it reads on where it left
    off; with no chain left to begin, it takes the far half of the longest."""

    def __init__(self, chains: Iterable[Hashable]) -> None:
        by_chain: dict[Hashable, deque[int]] = {}
        for index, chain in enumerate(chains):
            by_chain.setdefault(chain, deque()).append(index)
        self._unclaimed = deque(by_chain.values())
        self.size = sum(map(len, self._unclaimed))
        self._claimed: dict[Hashable, deque[int]] = {}

    def take(self, slot: Hashable) -> int | None:
        if not self._claimed.get(slot):
            if self._unclaimed:
                self._claimed[slot] = self._unclaimed.popleft()
            elif longest := max(self._claimed.values(), key=len, default=None):
                far_half = [longest.pop() for _ in range((len(longest) + 1) // 2)]
                self._claimed[slot] = deque(reversed(far_half))
            else:
                return None
        self.size -= 1
        return self._claimed[slot].popleft()

    def put_back(self, index: int) -> None:
        self.size += 1
        self._unclaimed.appendleft(deque([index]))


class PoolRunner:
    def __init__(self, fleet: Fleet, dispatcher: Dispatcher) -> None:
        self._fleet, self._dispatcher = fleet, dispatcher

    def engine_bytes(self) -> dict[str, int]:
        total: Counter[str] = Counter()
        for report in self._fleet.crew.ask("report", list(self._dispatcher.policy.routes)).values():
            total.update(report["bytes"])
        return total

    def run(self, tasks: Sequence[Task]) -> Generator[tuple[int, Any], None, None]:
        backlog, attempts = Backlog(task.chain for task in tasks), Counter[int]()
        running: dict[Any, tuple[Slot, int]] = {}
        resting: dict[str, float] = {}  # workers that failed, until the table can know of it
        remaining, worked_at = len(tasks), time.monotonic()
        try:
            while remaining:
                self._dispatcher.check_open()
                self._start_tasks(tasks, backlog, running, resting)
                if running:
                    worked_at = time.monotonic()
                elif time.monotonic() - worked_at > self._dispatcher.settings.lost_timeout_s:
                    raise PoolError("no worker is left; once there is one, run the job again")
                else:
                    time.sleep(POLL_S)
                    continue
                for ref in ray.wait(list(running), timeout=POLL_S)[0]:
                    (worker, _), index = running.pop(ref)
                    try:
                        result = ray.get(ref)
                    except RayError as error:
                        attempts[index] += 1
                        _raise_unless_worker_failed(error, tasks[index], attempts[index])
                        resting[worker] = time.monotonic() + SILENCE_S
                        backlog.put_back(index)
                    else:
                        remaining -= 1
                        # Before the caller takes the result in, which waits for the disk.
                        self._start_tasks(tasks, backlog, running, resting)
                        yield index, result
        finally:
            for ref in running:
                self._dispatcher.cancel(ref)

    def _start_tasks(
        self,
        tasks: Sequence[Task],
        backlog: Backlog,
        running: dict[Any, tuple[Slot, int]],
        resting: dict[str, float],
    ) -> None:
        busy = {slot for slot, _ in running.values()}
        routes = [
            route
            for route in self._dispatcher.policy.usable
            if route.answering and resting.get(route.name, 0) < time.monotonic()
        ]
        # Until the end is near, one more waits at each worker, so that none idles on the driver.
        spare = backlog.size > 2 * len(routes)
        free = [
            (n, route)
            for route in routes
            for n in range(JOB_SLOTS[route.kind] + spare)
            if (route.name, n) not in busy
        ]
        # Every worker gets one task before any gets a second, and the fastest gets its first.
        for number, route in sorted(free, key=lambda pair: (pair[0], pair[1].costs.byte_s)):
            if (index := backlog.take((route.name, number))) is None:
                return
            call = self._dispatcher.send_to(route, "task", tasks[index], tasks[index].nbytes)
            running[call.ref] = (route.name, number), index


def _raise_unless_worker_failed(error: RayError, task: Task, attempts: int) -> None:
    if isinstance(error, RayTaskError) and not isinstance(error, TaskCancelledError):
        raise error.cause if isinstance(error.cause, RaytokError) else error from None
    if attempts == MAX_ATTEMPTS:
        raise PoolError(f"{attempts} workers died while working on {task.name}: {error}") from None
