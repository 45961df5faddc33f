"""Ways to look into a pool, and to make its workers slow or dead."""

import os
import signal
import tempfile
from contextlib import contextmanager

import ray

from raytok.engines.base import NO_PROMPTS
from tests.assets import eventually


def requests_by_worker(pool):
    return {worker["name"]: worker["requests"] for worker in pool.metrics()["workers"]}


def served_by(pool, action):
    """The names of the workers that answered `action`'s requests."""
    before = requests_by_worker(pool)
    action()
    return {name for name, count in requests_by_worker(pool).items() if count > before[name]}


def in_workers(pool, function, kind=""):
    names = [name for name in pool._deployment.workers.names() if name.startswith(kind)]
    return ray.get(
        [pool._deployment.workers.worker(name).__ray_call__.remote(function) for name in names]
    )


@contextmanager
def holding(pool, kind=""):
    """Until the block ends, a worker that gets a text that starts with "hold" is busy with it."""

    def install(worker):
        cascade, worker._core.prompts = worker._core.cascade, NO_PROMPTS

        def encode(documents, options, level=0):
            if any(documents.row(row)[:4].tobytes() == b"hold" for row in range(len(documents))):
                eventually(lambda: not os.path.exists(gate), timeout_s=600)
            return type(cascade).encode(cascade, documents, options, level)

        cascade.encode = encode

    with tempfile.TemporaryDirectory() as gate:
        in_workers(pool, install, kind)
        yield


def busy_workers(pool):
    return [worker for worker in pool.metrics()["workers"] if worker["queue_depth"]]


class CrashesWhenRun(str):
    """Text that kills any worker that measures it, restarted or not, but not its maker."""

    def __new__(cls, text, maker=None):
        self = super().__new__(cls, text)
        self.maker = maker or os.getpid()
        return self

    def __reduce__(self):
        return CrashesWhenRun, (str(self), self.maker)

    def __len__(self):
        return super().__len__() if os.getpid() == self.maker else os._exit(1)


def kill(pid):
    os.kill(pid, signal.SIGKILL)


def router_pid(pool):
    return ray.get(pool._deployment.router.__ray_call__.remote(lambda router: os.getpid()))


def await_whole(pool, count):
    eventually(lambda: len(pool.metrics()["workers"]) == count)
    eventually(lambda: sum(r.answering for r in pool._dispatcher.policy.routes.values()) == count)
