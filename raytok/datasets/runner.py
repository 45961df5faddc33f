"""What runs a job's tasks, and the runner that needs no Ray."""

import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from queue import SimpleQueue
from typing import Any, Protocol

from raytok.core.core import Core
from raytok.datasets.backlog import Backlog, Streamed, Task
from raytok.engines.base import job_threads

Progress = Callable[[int, int], None]
"""Called with the bytes done and the bytes in all."""


class Runner(Protocol):
    def run(self, tasks: Sequence[Task]) -> Generator[tuple[int, Any], None, None]:
        """Each task's index and result, as they finish. A stream's tasks all have its first's."""

    def engine_bytes(self) -> dict[str, int]: ...


def run_all(
    runner: Runner,
    tasks: Sequence[Task],
    take: Callable[[Any], None],
    progress: Progress | None = None,
    total: int = 0,
) -> None:
    """`take` gets each result. Of the `total` bytes, those that are in no task count as done."""
    report = progress or (lambda done, total: None)
    left = [task.nbytes for task in tasks]
    report(done := (total := max(total, sum(left))) - sum(left), total)
    with closing(runner.run(tasks)) as results:
        for index, result in results:
            take(result)
            rest = min(result.bytes_left, left[index]) if isinstance(result, Streamed) else 0
            done, left[index] = done + left[index] - rest, rest
            report(done, total)


class LocalRunner:
    """When fewer tasks are left than threads, the engine's own threads fill the cores."""

    def __init__(self, core: Core | None, threads: int) -> None:
        """Packing needs no `core`."""
        self._core, self._threads = core, threads

    def run(self, tasks: Sequence[Task]) -> Generator[tuple[int, Any], None, None]:
        return run_on_threads(tasks, self._threads, lambda task, _: task.run(self._core))

    def engine_bytes(self) -> dict[str, int]:
        return dict(self._core.metrics()["bytes"]) if self._core else {}


def run_on_threads(
    tasks: Sequence[Task], count: int, run: Callable[[Task, int], Any], share_streams: bool = True
) -> Generator[tuple[int, Any], None, None]:
    """`run` is also given the thread's number. After a failure the running tasks finish, and the
    error of the earliest is raised."""
    backlog, lock = Backlog(tasks, on_one_machine=True), threading.Lock()
    results = SimpleQueue[tuple[int, Any] | None]()
    failures: dict[tuple[int, int], BaseException] = {}

    def take(slot: int) -> int | None:
        with lock:
            return None if failures else backlog.take(slot, joins_any=share_streams)

    def work(slot: int) -> None:
        job_threads.add(threading.get_ident())
        while (index := take(slot)) is not None:
            try:
                result = run(backlog.tasks[index], slot)
                with lock:
                    results.put((backlog.finish(index, result), result))
            except BaseException as error:
                failures[backlog.firsts[index], index] = error
        job_threads.discard(threading.get_ident())
        results.put(None)

    with ThreadPoolExecutor(count, "raytok-job") as threads:
        try:
            for _ in [threads.submit(work, slot) for slot in range(count)]:
                yield from iter(results.get, None)
        except BaseException as error:
            failures[-1, -1] = error
    if failures:
        raise failures[min(failures)]
