"""The runner for rows that are rendered in Python, whose threads would only take turns."""

import multiprocessing
import os
import signal
import threading
import traceback
from collections import Counter
from collections.abc import Generator, Sequence
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

from raytok.core.core import Core
from raytok.cores import usable_memory
from raytok.datasets.backlog import Task
from raytok.datasets.runner import LocalRunner, run_on_threads
from raytok.errors import DatasetError
from raytok.loading.spec import Spec
from raytok.settings import MIB, Settings

MIN_BYTES = 8 * MIB
"""Less is done before a process has started."""
MEMORY_PER_PROCESS = 512 * MIB


class ProcessRunner:
    """Each thread hands its tasks to a process of its own, which lives until `close`."""

    def __init__(self, core: Core) -> None:
        self._core, self._here = core, LocalRunner(core, core.settings.threads)
        self._count = min(core.settings.threads, usable_memory() // MEMORY_PER_PROCESS)
        self._pipes: dict[int, Connection] = {}
        self._bytes: dict[int, dict[str, int]] = {}

    def run(self, tasks: Sequence[Task]) -> Generator[tuple[int, Any], None, None]:
        is_large = sum(task.nbytes for task in tasks) >= MIN_BYTES
        if self._count > 1 and is_large and (tasks[1:] or tasks[0].following):
            return run_on_threads(tasks, self._count, self._hand_over, share_streams=False)
        return self._here.run(tasks)

    def _hand_over(self, task: Task, slot: int) -> Any:
        try:
            pipe = self._pipes.get(slot) or self._start(slot)
            pipe.send(task.for_a_worker())
            result, self._bytes[slot] = pipe.recv()
        except (EOFError, OSError):
            raise DatasetError(
                f"{task.name}: its process has ended, perhaps for lack of memory; run the job "
                "again, with a lower RAYTOK_THREADS if this repeats"
            ) from None
        if isinstance(result, Exception):
            raise result
        return result

    def _start(self, slot: int) -> Connection:
        self._pipes[slot], theirs = multiprocessing.Pipe()
        with theirs:
            arguments = theirs, self._core.spec, replace(self._core.settings, threads=1)
            multiprocessing.get_context("spawn").Process(None, _serve, None, arguments).start()
        return self._pipes[slot]

    def engine_bytes(self) -> dict[str, int]:
        return sum(map(Counter, self._bytes.values()), Counter(self._here.engine_bytes()))

    def close(self) -> None:
        for pipe in self._pipes.values():
            pipe.close()


def _serve(pipe: Connection, spec: Spec, settings: Settings) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # the command reports it
    threading.Thread(target=_end_with_the_command, daemon=True).start()
    core = Core.without_cuda(spec, settings)
    while True:
        try:
            run = pipe.recv()
        except EOFError:
            os._exit(0)  # the command waits for this, and freeing a tokenizer is slow
        try:
            result = run(core)
        except Exception as error:
            (result := error).add_note(traceback.format_exc())  # a pickle has no traceback
        pipe.send((result, core.metrics()["bytes"]))


def _end_with_the_command() -> None:
    """If that is killed, the same job may be started again at once."""
    if command := multiprocessing.parent_process():
        command.join()
        os._exit(1)
