"""Starts, resizes and ends a pool's actors."""

from __future__ import annotations

import contextlib
import logging
import time
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raytok.errors import EngineError, PoolError, SettingsError
from raytok.pool import cluster
from raytok.pool.placement import Seat, place, worker_memory_bytes
from raytok.pool.policy import Route, kind_of
from raytok.pool.router import POLL_S, ROUTER_NAME, SILENCE_S, Router, worker_names
from raytok.pool.shipment import Shipment
from raytok.pool.worker import Worker
from raytok.settings import Settings
from raytok.spec.spec import Spec

logger = logging.getLogger("raytok")

QUIET_S = 5 * POLL_S
"""How long a draining worker must hold nothing, so that every client has heard."""


def namespace_of(name: str) -> str:
    return f"raytok-{name}"


def check_counts(gpu_workers: int | None, cpu_workers: int | None) -> None:
    for name, count in ("gpu_workers", gpu_workers), ("cpu_workers", cpu_workers):
        if count is not None and (type(count) is not int or count < 0):
            raise SettingsError(f"{name} is {count!r}; expected None or a whole number, 0 or more")
    if gpu_workers == cpu_workers == 0:
        raise SettingsError("gpu_workers and cpu_workers are both 0; a pool needs a worker")


class Fleet:
    """The creator owns the workers. If the router did, they would die with it."""

    def __init__(self, router: Any, shipment: Shipment, spec: Spec) -> None:
        self.router, self.shipment, self.spec = router, shipment, spec
        self.settings = shipment.settings
        self._workers: dict[str, Any] = {}

    @classmethod
    def create(cls, spec: Spec, settings: Settings, name: str | None) -> Fleet:
        namespace = namespace_of(name or uuid.uuid4().hex)
        shipment = Shipment.send(spec, namespace, settings, lasting=name is not None)
        try:
            router = _start(Router, ROUTER_NAME, shipment, shipment)
        except ValueError:
            raise PoolError(
                f"a pool named {name!r} is running; join it with Pool.connect"
            ) from None
        shipment.deposit(spec)
        return cls(router, shipment, spec)

    @classmethod
    def find(cls, namespace: str) -> Fleet:
        try:
            router = ray.get_actor(ROUTER_NAME, namespace)
            shipment = ray.get(router.shipment.remote())
        except (ValueError, RayError):
            raise PoolError(
                f"no pool named {namespace.removeprefix('raytok-')!r} is running"
            ) from None
        return cls(router, shipment, shipment.receive())

    def worker(self, name: str) -> Any:
        """Raises `ValueError` if it has been removed."""
        if name not in self._workers:
            self._workers[name] = ray.get_actor(name, self.shipment.namespace)
        return self._workers[name]

    def names(self) -> list[str]:
        return worker_names(self.shipment.namespace)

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

    def hire(self, gpu_workers: int | None, cpu_workers: int | None) -> list[str]:
        """Start more workers. They are ready once `await_ready` returns."""
        names = []
        for seat in self._find_seats(gpu_workers, cpu_workers):
            names.append(name := f"{seat.kind}-{uuid.uuid4().hex[:8]}")
            self._workers[name] = _start(
                Worker, name, self.shipment, name, seat.kind, self.shipment,
                num_cpus=seat.cpus, num_gpus=int(seat.kind == "gpu"),
                scheduling_strategy=NodeAffinitySchedulingStrategy(seat.node_id, soft=True),
            )  # fmt: skip
        return names

    def _find_seats(self, gpu_workers: int | None, cpu_workers: int | None) -> list[Seat]:
        worker_bytes = worker_memory_bytes(len(self.spec.json))
        deadline = time.monotonic() + self.settings.schedule_timeout_s
        while True:
            nodes = cluster.free_resources()
            try:
                return place(
                    nodes, gpu_workers, cpu_workers, worker_bytes, self.settings.spare_cpu_share
                )
            except PoolError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(POLL_S)

    def await_ready(self, names: list[str], gpus_required: bool) -> None:
        """A GPU worker that cannot use its card is an error, or else gives the card back."""
        try:
            calls = [self._workers[name].report.remote() for name in names]
            reports = ray.get(calls, timeout=self.settings.start_timeout_s)
        except RayError as error:
            self.kill(names)
            if not isinstance(error, TimeoutError):
                raise PoolError(f"a worker failed to start: {error}") from None
            raise PoolError(
                f"the workers did not start in start_timeout_s={self.settings.start_timeout_s:g}; "
                f"the cluster has these resources free: {ray.available_resources()}"
            ) from None
        idle = {r["name"]: r["refusals"]["cuda"] for r in reports if "cuda" in r["refusals"]}
        if idle:
            message = f"a GPU worker cannot serve {self.spec.name}: {next(iter(idle.values()))}"
            self.kill(names if gpus_required else list(idle))
            if gpus_required:
                raise EngineError(message)
            logger.warning(f"{message}; the pool goes on without it")

    def resize(
        self, gpu_workers: int | None, cpu_workers: int | None, routes: Mapping[str, Route]
    ) -> None:
        # Those that do not answer come last, so they are the first to go.
        names = sorted(
            self.names(), key=lambda name: not (name in routes and routes[name].answering)
        )
        gpus, cpus = ([name for name in names if kind_of(name) == kind] for kind in ("gpu", "cpu"))
        gpu_workers = len(gpus) if gpu_workers is None else gpu_workers
        cpu_workers = len(cpus) if cpu_workers is None else cpu_workers
        check_counts(gpu_workers, cpu_workers)
        hired = self.hire(max(gpu_workers - len(gpus), 0), max(cpu_workers - len(cpus), 0))
        self.await_ready(hired, gpus_required=True)
        ray.get(self.router.refresh.remote())
        self._retire(gpus[gpu_workers:] + cpus[cpu_workers:])

    def _retire(self, names: list[str]) -> None:
        """Kill workers once they are idle: a killed worker's requests would fail."""
        deadline, busy_at = time.monotonic() + self.settings.lost_timeout_s, time.monotonic()
        while names and time.monotonic() < min(busy_at + QUIET_S, deadline):
            held = self.ask("drain", names)
            if any(held.values()):
                deadline = time.monotonic() + self.settings.lost_timeout_s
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

    def destroy(self) -> None:
        self.kill(self.names())
        self.shipment.discard()
        ray.kill(self.router)


def _start(actor: Any, name: str, shipment: Shipment, *arguments: Any, **options: Any) -> Any:
    lifetime = "detached" if shipment.lasting else "non_detached"
    named = actor.options(name=name, namespace=shipment.namespace, lifetime=lifetime, **options)
    return named.remote(*arguments)
