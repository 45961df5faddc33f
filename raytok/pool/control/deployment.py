"""A pool as a whole: its router, its workers, and its size."""

from __future__ import annotations

import contextlib
import uuid
from collections.abc import Mapping
from typing import Any

import ray
from ray.exceptions import RayError

from raytok.errors import PoolError, SettingsError
from raytok.loading.spec import Spec
from raytok.pool.control import cluster
from raytok.pool.control.group import ROUTER_NAME, WorkerGroup, start_actor
from raytok.pool.control.growth import KNOWN_NODES, SIZES, Growth
from raytok.pool.control.router import Router
from raytok.pool.protocol import Route, kind_of
from raytok.pool.store import PoolStore
from raytok.settings import Settings

QUIET_TABLES = 5
"""A draining worker must hold nothing for this many tables, so that every client has heard."""


class NameTaken(PoolError):
    """Another pool has the name, though it may still be starting."""


def namespace_of(name: str) -> str:
    return f"raytok-{name}"


def check_counts(gpu_workers: int | None, cpu_workers: int | None) -> None:
    for name, count in ("gpu_workers", gpu_workers), ("cpu_workers", cpu_workers):
        if count is not None and (type(count) is not int or count < 0):
            raise SettingsError(f"{name} is {count!r}; expected None or a whole number, 0 or more")
    if gpu_workers == cpu_workers == 0:
        raise SettingsError("gpu_workers and cpu_workers are both 0; a pool needs a worker")


class Deployment:
    """The creator owns the workers. If the router did, they would die with it."""

    def __init__(self, router: Any, store: PoolStore, spec: Spec) -> None:
        self.router, self.store, self.spec = router, store, spec
        self.settings, self.workers = store.settings, WorkerGroup(store)
        self._job_id = ray.get_runtime_context().get_job_id()
        self._growth: Growth | None = None

    @classmethod
    def create(cls, spec: Spec, settings: Settings, name: str | None) -> Deployment:
        namespace = namespace_of(name or uuid.uuid4().hex)
        store = PoolStore.create(spec, namespace, settings, detached=name is not None)
        try:
            router = start_actor(Router, ROUTER_NAME, store, store)
        except ValueError:
            raise NameTaken(
                f"a pool named {name!r} is running; join it with Pool.connect"
            ) from None
        store.initialize(spec)
        return cls(router, store, spec)

    @classmethod
    def find(cls, namespace: str) -> Deployment:
        try:
            router = ray.get_actor(ROUTER_NAME, namespace)
            store = ray.get(router.store.remote())
        except (ValueError, RayError):
            raise PoolError(
                f"no pool named {namespace.removeprefix('raytok-')!r} is running"
            ) from None
        return cls(router, store, store.read_spec())

    @property
    def connected(self) -> bool:
        """Asked before calling Ray, which would otherwise start a new cluster by itself."""
        return bool(ray.is_initialized() and ray.get_runtime_context().get_job_id() == self._job_id)

    def start_workers(self, gpu_workers: int | None, cpu_workers: int | None) -> list[str]:
        """Start the first workers. They are ready once `workers.await_ready` returns."""
        self.store.write(KNOWN_NODES, {node.node_id for node in cluster.nodes()})
        names = self.workers.start_workers(self.workers.await_placements(gpu_workers, cpu_workers))
        self.store.write(SIZES, {"gpu": gpu_workers, "cpu": cpu_workers})
        if not self.store.detached:
            self._growth = Growth(self.workers, self.router.refresh.remote, lambda: self.connected)
        return names

    def resize(
        self, gpu_workers: int | None, cpu_workers: int | None, routes: Mapping[str, Route]
    ) -> None:
        asked = {"gpu": gpu_workers, "cpu": cpu_workers}
        sizes = self.store.read(SIZES) | {k: n for k, n in asked.items() if n is not None}
        # Those that do not answer come last, so they are the first to go.
        names = sorted(
            self.workers.names(), key=lambda name: not (name in routes and routes[name].answering)
        )
        gpus, cpus = ([name for name in names if kind_of(name) == kind] for kind in asked)
        gpu_workers = len(gpus) if gpu_workers is None else gpu_workers
        cpu_workers = len(cpus) if cpu_workers is None else cpu_workers
        check_counts(gpu_workers, cpu_workers)
        lacking = max(gpu_workers - len(gpus), 0), max(cpu_workers - len(cpus), 0)
        self.workers.await_ready(
            self.workers.start_workers(self.workers.await_placements(*lacking)), gpus_required=True
        )
        self.store.write(SIZES, sizes)
        _, interval_s = ray.get([self.router.refresh.remote(), self.router.interval_s.remote()])
        self.workers.drain_and_kill(
            gpus[gpu_workers:] + cpus[cpu_workers:], QUIET_TABLES * interval_s
        )

    def destroy(self) -> None:
        if self._growth:
            self._growth.stop()
        elif self.store.detached:
            with contextlib.suppress(RayError):
                ray.get(self.router.stop_growing.remote(), timeout=self.settings.lost_timeout_s)
        self.workers.kill(self.workers.names())
        self.store.clear()
        ray.kill(self.router)
