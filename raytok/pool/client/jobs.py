"""Runs a dataset's tasks on the pool's workers, and moves them when a worker fails."""

import time
from collections import Counter, deque
from collections.abc import Generator, Hashable, Iterable, Sequence
from typing import Any

import ray
from ray.exceptions import RayError

from raytok.datasets.runner import Task
from raytok.pool.client.client import Client
from raytok.pool.client.dispatcher import NoWorker
from raytok.pool.client.retry import Retry
from raytok.pool.intervals import POLL_S
from raytok.pool.protocol import Request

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
    def __init__(self, client: Client) -> None:
        self._client, self._dispatcher = client, client.dispatcher

    def engine_bytes(self) -> dict[str, int]:
        total: Counter[str] = Counter()
        for report in self._client.ask_workers("report").values():
            total.update(report["bytes"])
        return total

    def run(self, tasks: Sequence[Task]) -> Generator[tuple[int, Any], None, None]:
        backlog = Backlog(task.chain for task in tasks)
        retries = [Retry(self._dispatcher, task.name) for task in tasks]
        running: dict[Any, tuple[Slot, int]] = {}
        remaining, worked_at = len(tasks), time.monotonic()
        try:
            while remaining:
                self._dispatcher.check_open()
                self._start_tasks(tasks, backlog, running)
                if running:
                    worked_at = time.monotonic()
                elif time.monotonic() - worked_at > self._dispatcher.settings.lost_timeout_s:
                    raise NoWorker("no worker is left; once there is one, run the job again")
                else:
                    time.sleep(POLL_S)
                    continue
                for ref in ray.wait(list(running), timeout=POLL_S)[0]:
                    (worker, _), index = running.pop(ref)
                    try:
                        result = ray.get(ref)
                    except RayError as error:
                        retries[index].after(worker, error)
                        backlog.put_back(index)
                    else:
                        remaining -= 1
                        # Before the caller takes the result in, which waits for the disk.
                        self._start_tasks(tasks, backlog, running)
                        yield index, result
        finally:
            for ref in running:
                self._dispatcher.cancel(ref)

    def _start_tasks(
        self,
        tasks: Sequence[Task],
        backlog: Backlog,
        running: dict[Any, tuple[Slot, int]],
    ) -> None:
        busy = {slot for slot, _ in running.values()}
        avoided = self._dispatcher.avoided()
        routes = [route for route in self._dispatcher.answering() if route.name not in avoided]
        # Until the end is near, one more waits at each worker, so that none idles on the driver.
        spare = backlog.size > 2 * len(routes)
        free = [
            (n, route)
            for route in routes
            for n in range(route.job_slots + spare)
            if (route.name, n) not in busy
        ]
        # Every worker gets one task before any gets a second, and the fastest gets its first.
        for number, route in sorted(free, key=lambda pair: (pair[0], pair[1].costs.byte_s)):
            if (index := backlog.take((route.name, number))) is None:
                return
            task, behind = tasks[index], backlog.size / len(routes)
            request = Request("run_task", task.for_a_worker(), task.nbytes, behind=behind)
            call = self._dispatcher.send_to(route, request, outlasts_restarts=False)
            running[call.ref] = (route.name, number), index
