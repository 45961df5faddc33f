"""The router actor: watches the workers, and publishes the route table that clients choose from.

It owns nothing and keeps nothing that it cannot learn again, so its death loses no request.
"""

import asyncio
import contextlib
import time
from dataclasses import replace
from typing import Any

import ray
from ray.exceptions import RayError

from raytok.pool.policy import Route
from raytok.pool.shipment import Shipment

ROUTER_NAME = "router"

POLL_S = 0.2
SILENCE_S = 2.0
"""A worker that takes longer to answer gets no new requests until it does."""
DISCOVERY_S = 5.0
LONG_POLL_S = 5.0

Table = tuple[int, list[Route]]
"""A version and the routes."""


def worker_names(namespace: str) -> list[str]:
    actors: Any = ray.util.list_named_actors(all_namespaces=True)
    names = (actor["name"] for actor in actors if actor["namespace"] == namespace)
    return sorted(name for name in names if name != ROUTER_NAME)


@ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1, max_concurrency=10_000)
class Router:
    def __init__(self, shipment: Shipment) -> None:
        self._shipment = shipment
        self._watchers: dict[str, asyncio.Task[None]] = {}
        self._routes: dict[str, Route] = {}
        self._table: Table = 0, []
        self._published = asyncio.Event()
        self._publisher: asyncio.Task[None] | None = None

    async def shipment(self) -> Shipment:
        return self._shipment

    async def refresh(self) -> Table:
        """Look for workers now, and hear from each before answering."""
        names = await asyncio.to_thread(worker_names, self._shipment.namespace)
        for name in self._watchers.keys() - set(names):
            self._watchers.pop(name).cancel()
            self._routes.pop(name, None)
        await asyncio.gather(*(self._adopt(name) for name in names if name not in self._watchers))
        self._publish()
        self._publisher = self._publisher or asyncio.create_task(self._keep_publishing())
        return self._table

    @ray.method(max_task_retries=0)  # or ending the pool would log a failure for each client
    async def table(self, known_version: int) -> Table | None:
        """The next table, or None if nothing has changed for a while."""
        if self._publisher is None:  # restarted
            return await self.refresh()
        if known_version == self._table[0]:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._published.wait(), LONG_POLL_S)
        return None if known_version == self._table[0] else self._table

    async def _adopt(self, name: str) -> None:
        with contextlib.suppress(ValueError):  # gone already
            worker = await asyncio.to_thread(ray.get_actor, name, self._shipment.namespace)
            if name not in self._watchers:
                self._routes[name] = Route.unheard_of(name)
                self._watchers[name] = asyncio.create_task(self._watch(name, worker))
        deadline = time.monotonic() + SILENCE_S
        while (
            name in self._routes
            and not self._routes[name].answering
            and time.monotonic() < deadline
        ):
            await asyncio.sleep(0.01)

    async def _watch(self, name: str, worker: Any) -> None:
        while True:
            reply = asyncio.wrap_future(worker.status.remote().future())
            try:
                if not (await asyncio.wait([reply], timeout=SILENCE_S))[0]:
                    self._routes[name] = replace(self._routes[name], answering=False)
                self._routes[name], needs_restart = await reply
                if needs_restart:
                    ray.kill(worker, no_restart=False)
            except RayError:
                self._routes[name] = replace(self._routes[name], answering=False)
            await asyncio.sleep(POLL_S)

    async def _keep_publishing(self) -> None:
        while True:
            for _ in range(round(DISCOVERY_S / POLL_S)):
                await asyncio.sleep(POLL_S)
                self._publish()
            with contextlib.suppress(RayError):  # the cluster's head may be restarting
                await self.refresh()

    def _publish(self) -> None:
        routes = [self._routes[name] for name in sorted(self._routes)]
        if routes != self._table[1] or not self._table[0]:
            # From the clock, so that a restarted router does not repeat a version.
            self._table = max(time.time_ns(), self._table[0] + 1), routes
            self._published.set()
            self._published = asyncio.Event()
