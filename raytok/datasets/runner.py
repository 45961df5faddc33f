"""What runs a job's tasks, and the runner that needs no Ray."""

from collections import defaultdict
from collections.abc import Callable, Generator, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from raytok import options
from raytok.core.core import Core

Progress = Callable[[int, int], None]
"""Called with the bytes done and the bytes in all."""


@dataclass(frozen=True)
class Task:
    name: str
    run: Callable[[Any], Any]
    """It is given the worker's `Core`."""
    nbytes: int
    chain: Hashable

    def for_a_worker(self) -> Callable[[Any], Any]:
        """`run`, in a process whose messages must name options as this one's do."""
        return partial(_run_worded, options.wording, self.run)


def _run_worded(wording: options.Wording, run: Callable[[Any], Any], core: Any) -> Any:
    options.wording = wording
    return run(core)


class Runner(Protocol):
    def run(self, tasks: Sequence[Task]) -> Generator[tuple[int, Any], None, None]:
        """Each task's index and result, as they finish."""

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
    left = sum(task.nbytes for task in tasks)
    report((total := max(total, left)) - left, total)
    with closing(runner.run(tasks)) as results:
        for index, result in results:
            take(result)
            report(total - (left := left - tasks[index].nbytes), total)


class LocalRunner:
    """A thread follows one chain of tasks. With few chains, the engine's threads fill the cores."""

    def __init__(self, core: Core | None, threads: int) -> None:
        """Packing needs no `core`."""
        self._core, self._threads = core, threads

    def run(self, tasks: Sequence[Task]) -> Generator[tuple[int, Any], None, None]:
        """In order, so that of several bad rows the first is reported."""
        results = [Future[Any]() for _ in tasks]
        chains = defaultdict(list)
        for task, result in zip(tasks, results, strict=True):
            chains[task.chain].append((task, result))
        with ThreadPoolExecutor(self._threads, "raytok-job") as threads:
            try:
                for chain in chains.values():
                    threads.submit(self._follow, chain)
                yield from enumerate(map(Future.result, results))
            finally:
                for result in results:
                    result.cancel()

    def _follow(self, chain: list[tuple[Task, Future[Any]]]) -> None:
        for task, result in chain:
            if result.set_running_or_notify_cancel():
                try:
                    result.set_result(task.run(self._core))
                except BaseException as error:
                    result.set_exception(error)

    def engine_bytes(self) -> dict[str, int]:
        return dict(self._core.metrics()["bytes"]) if self._core else {}
