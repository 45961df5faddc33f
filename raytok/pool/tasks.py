"""Runs tasks that need no tokenizer, as packing's do, on Ray alone."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

import ray
from ray.exceptions import RayError

from raytok.datasets.backlog import Task
from raytok.datasets.runner import Runner
from raytok.errors import PoolError, RaytokError, SettingsError
from raytok.options import option
from raytok.pool.client.retry import MAX_ATTEMPTS
from raytok.pool.control import cluster

_run = ray.remote(max_retries=MAX_ATTEMPTS - 1)(lambda run: run(None))


@contextmanager
def task_runner(cpus: int | None, address: str | None) -> Iterator[Runner]:
    """It runs `cpus` tasks at a time, or one for each CPU of the cluster."""
    if cpus is not None and cpus < 1:
        raise SettingsError(f"{option('cpu_workers')} is {cpus}; expected 1 or more")
    with cluster.connection(address, **cluster.private_resources(0, cpus, False)):
        nodes = cluster.nodes()
        if not any(node.free_cpus for node in nodes) and not cluster.has_autoscaler():
            raise PoolError("the cluster has no free CPU")  # Ray would wait for ever
        yield _TaskRunner(cpus or sum(node.cpus for node in nodes) or 1)


class _TaskRunner:
    def __init__(self, slots: int) -> None:
        self._slots = slots

    def engine_bytes(self) -> dict[str, int]:
        return {}

    def run(self, tasks: Sequence[Task]) -> Generator[tuple[int, Any], None, None]:
        sent = ((_run.remote(task.for_a_worker()), index) for index, task in enumerate(tasks))
        running = dict(islice(sent, self._slots))
        try:
            while running:
                [ref], _ = ray.wait(list(running))
                index = running.pop(ref)
                result = _result(ref, tasks[index].name)
                running.update(islice(sent, 1))
                yield index, result
        finally:
            for ref in running:
                ray.cancel(ref)


def _result(ref: Any, name: str) -> Any:
    try:
        return ray.get(ref)
    except RayError as error:
        cause = getattr(error, "cause", None)
        raise cause if isinstance(cause, RaytokError) else PoolError(f"{name}: {error}") from None
