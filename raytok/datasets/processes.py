"""The runner for rows that are rendered in Python, where threads would only take turns.

On two cores it saves a third of the time of labelling 50,000 chats, and threads gain from no
further core.

Each process runs this file as a program. `multiprocessing` would import the caller's script again,
and would wait for ever for a child that dies while it is being started.
"""

import os
import subprocess
import sys
import threading
import traceback
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection, Pipe
from typing import Any

from raytok.core.core import Core
from raytok.cores import usable_memory
from raytok.datasets.backlog import Task
from raytok.datasets.runner import LocalRunner, Results, run_on_threads
from raytok.errors import DatasetError
from raytok.settings import MIB

MIN_BYTES = 8 * MIB
"""Less input is done before a process has started."""
MEMORY_PER_PROCESS = 512 * MIB


class ProcessRunner:
    """Each thread hands its tasks to a process of its own, which lives until `close`."""

    def __init__(self, core: Core) -> None:
        self._core, self._here = core, LocalRunner(core, core.settings.threads)
        self._children: list[_Child] = []

    def run(self, tasks: Sequence[Task]) -> Results:
        count = min(self._core.settings.threads, usable_memory() // MEMORY_PER_PROCESS)
        if not any(task.following for task in tasks):
            count = min(count, len(tasks))
        if count < 2 or sum(task.nbytes for task in tasks) < MIN_BYTES:
            return self._here.run(tasks)
        while len(self._children) < count:
            self._children.append(_Child(self._core))
        return run_on_threads(tasks, count, self._hand_over, share_streams=False, cancel=self.close)

    def _hand_over(self, task: Task, slot: int) -> Any:
        return self._children[slot].run(task)

    def engine_bytes(self) -> dict[str, int]:
        total = Counter(self._here.engine_bytes())
        for child in self._children:
            total.update(child.engine_bytes)
        return total

    def close(self) -> None:
        for child in self._children:
            child.kill()


class _Child:
    def __init__(self, core: Core) -> None:
        self.engine_bytes: dict[str, int] = {}
        self._unsent = [(core.spec, replace(core.settings, threads=1))]
        self._pipe, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                process_group=0,  # so a terminal's Ctrl-C reaches only the job, which reports it
            )

    def run(self, task: Task) -> Any:
        try:
            if self._unsent:
                self._pipe.send(self._unsent.pop())
            self._pipe.send(task.run)
            result, self.engine_bytes = self._pipe.recv()
        except (EOFError, OSError):
            raise DatasetError(
                f"{task.name}: its process has ended, perhaps for lack of memory; run the job "
                "again, with a lower RAYTOK_THREADS if this repeats"
            ) from None
        if isinstance(result, Exception):
            raise result
        return result

    def kill(self) -> None:
        with self._process:
            self._process.kill()


def _serve(pipe: Connection) -> None:
    core = Core.without_cuda(*pipe.recv())
    while True:
        run = pipe.recv()
        try:
            result = run(core)
        except Exception as error:
            error.add_note(traceback.format_exc())  # a pickle has no traceback
            result = error
        pipe.send((result, core.metrics()["bytes"]))


def _end_with_the_job() -> None:
    """The job never writes to standard input, which therefore ends when the job does."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_end_with_the_job, daemon=True).start()
    with suppress(EOFError, ConnectionError):  # the job was killed
        _serve(Connection(int(sys.argv[1])))
