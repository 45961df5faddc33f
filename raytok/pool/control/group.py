"""Starts, finds and ends a pool's workers. Whoever starts a worker of an unnamed pool owns it."""

import contextlib
import logging
import re
import time
import uuid
from collections.abc import Sequence
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raytok.errors import EngineError, PoolError
from raytok.pool import ray_compat
from raytok.pool.control import cluster
from raytok.pool.control.demand import Demand
from raytok.pool.control.placement import Node, last_resort, place, worker_memory_bytes
from raytok.pool.intervals import POLL_S, SILENCE_S
from raytok.pool.protocol import Placement
from raytok.pool.store import PoolStore
from raytok.pool.worker.actor import Worker

logger = logging.getLogger("raytok")

ROUTER_NAME = "router"
PROGRESS_S = 10.0
QUIET_TABLES = 5
"""A draining worker must hold nothing for this many tables, so that every client has heard."""


def start_actor(actor: Any, name: str, store: PoolStore, *arguments: Any, **options: Any) -> Any:
    options |= ray_compat.detached() if store.detached else {"lifetime": "non_detached"}
    named = actor.options(name=name, namespace=store.namespace, **options)
    return named.remote(*arguments)


class WorkerGroup:
    def __init__(self, store: PoolStore) -> None:
        self.store, self.settings = store, store.settings
        self._workers: dict[str, Any] = {}

    def worker(self, name: str) -> Any:
        """Raises `ValueError` if it has been removed."""
        if name not in self._workers:
            self._workers[name] = ray.get_actor(name, self.store.namespace)
        return self._workers[name]

    def names(self) -> list[str]:
        actors: Any = ray.util.list_named_actors(all_namespaces=True)
        names = (actor["name"] for actor in actors if actor["namespace"] == self.store.namespace)
        return sorted(name for name in names if name != ROUTER_NAME)

    def ask(
        self, method: str, names: Sequence[str], timeout_s: float = SILENCE_S
    ) -> dict[str, Any]:
        """The replies of the workers that answer in time."""
        calls = {}
        for name in names:
            with contextlib.suppress(ValueError):
                calls[getattr(self.worker(name), method).remote()] = name
        ready, late = (
            ray.wait(list(calls), num_returns=len(calls), timeout=timeout_s) if calls else ([], [])
        )
        for call in late:
            ray.cancel(call)
        replies = {}
        for call in ready:
            with contextlib.suppress(RayError):
                replies[calls[call]] = ray.get(call)
        return replies

    def occupied(self) -> list[Placement]:
        return list(self.ask("placement", self.names()).values())

    def placements_on(
        self,
        nodes: Sequence[Node],
        gpu_workers: int | None,
        cpu_workers: int | None,
        occupied: Sequence[Placement],
    ) -> list[Placement]:
        worker_bytes = worker_memory_bytes(self.store.spec_bytes)
        return place(nodes, gpu_workers, cpu_workers, worker_bytes, self.settings, occupied)

    def await_placements(self, gpu_workers: int | None, cpu_workers: int | None) -> list[Placement]:
        """Waits for what was asked for: another pool may just be ending, or nodes may be added."""
        settings, occupied, started = self.settings, self.occupied(), time.monotonic()
        gpus = [("GPU", settings.gpu_share)] * (gpu_workers or 0) * bool(settings.gpu_share)
        shape, demand = (*gpus, *[("CPU", 1)] * (cpu_workers or 0)), Demand()
        patience_s, tell_at_s = settings.schedule_timeout_s, min(settings.schedule_timeout_s, 1)
        try:
            while True:
                try:
                    nodes = cluster.nodes()
                    placements = self.placements_on(nodes, gpu_workers, cpu_workers, occupied)
                    break
                except PoolError as lack:
                    waited_s = time.monotonic() - started
                    if waited_s >= tell_at_s:
                        tell_at_s += PROGRESS_S
                        if shape and cluster.has_autoscaler():
                            patience_s = settings.autoscaler_timeout_s
                            logger.warning(
                                f"waiting for the autoscaler, {waited_s:.0f} s of autoscaler_"
                                f"timeout_s={patience_s:g}: {str(lack).partition(';')[0]}"
                            )
                    if waited_s > patience_s:
                        raise
                    demand.ask({shape: 1} if shape else {})
                    time.sleep(POLL_S)
        finally:
            demand.withdraw()
        if cpu_workers is None and all(placement.kind != "cpu" for placement in placements):
            placements.append(last_resort(nodes))
        return placements

    def start_workers(self, placements: Sequence[Placement]) -> list[str]:
        """They are ready once `await_ready` returns."""
        names = []
        for placement in placements:
            names.append(name := f"{placement.kind}-{uuid.uuid4().hex[:8]}")
            # A worker that reserves no GPU must not restart on a node that has none.
            near = NodeAffinitySchedulingStrategy(placement.node_id, soft=placement.card is None)
            self._workers[name] = start_actor(
                Worker, name, self.store, name, placement, self.store,
                num_cpus=placement.cpus, num_gpus=placement.gpus, scheduling_strategy=near,
            )  # fmt: skip
        return names

    def await_ready(self, names: list[str], gpus_required: bool) -> None:
        """A GPU worker that cannot use its card is an error, or else gives the card back."""
        try:
            calls = [self._workers[name].report.remote() for name in names]
            reports = ray.get(calls, timeout=self.settings.start_timeout_s)
        except RayError as error:
            self.kill(names)
            if not isinstance(error, TimeoutError):
                # Ray gives only the text of the traceback. One of our errors needs none.
                ours = re.search(r"^raytok\.[\w.]+: (.*)\s*\Z", str(error), re.MULTILINE)
                raise PoolError(f"a worker failed to start: {ours[1] if ours else error}") from None
            raise PoolError(
                f"the workers did not start in start_timeout_s={self.settings.start_timeout_s:g}; "
                f"the cluster has these resources free: {ray.available_resources()}"
            ) from None
        idle = {r["name"]: r["refusals"]["cuda"] for r in reports if "cuda" in r["refusals"]}
        if idle:
            message = f"a GPU worker cannot serve this tokenizer: {next(iter(idle.values()))}"
            self.kill(names if gpus_required else list(idle))
            if gpus_required:
                raise EngineError(message)
            logger.warning(f"{message}; the pool goes on without it")

    def drain_and_kill(self, names: list[str], table_s: float) -> None:
        """Kill workers once they are idle, or their requests would fail. The router publishes a
        table every `table_s`."""
        patience_s, quiet_s = self.settings.lost_timeout_s, QUIET_TABLES * table_s
        deadline, busy_at = time.monotonic() + patience_s, time.monotonic()
        while names and time.monotonic() < min(busy_at + quiet_s, deadline):
            held = self.ask("drain", names)
            if any(held.values()):
                deadline = time.monotonic() + patience_s
            if any(held.values()) or len(held) < len(names):
                busy_at = time.monotonic()
            time.sleep(POLL_S)
        self.kill(names)

    def kill(self, names: Sequence[str]) -> None:
        self.ask("drain", names, timeout_s=POLL_S)
        for name in names:
            with contextlib.suppress(ValueError):
                ray.kill(self.worker(name))
                del self._workers[name]
