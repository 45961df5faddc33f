"""The router actor: watches the workers, and publishes the route table that clients choose from.

It owns nothing and keeps nothing that it cannot learn again, so its death loses no request.
"""

import asyncio
import contextlib
import pickle
import time
from collections import Counter
from dataclasses import replace
from typing import Any

import ray
from ray.exceptions import RayError

from raytok.pool import intervals, ray_compat
from raytok.pool.control.group import WorkerGroup
from raytok.pool.control.growth import Growth
from raytok.pool.control.homes import with_homes
from raytok.pool.intervals import DISCOVERY_S, LONG_POLL_S, SILENCE_S
from raytok.pool.protocol import Route
from raytok.pool.store import PoolStore

Table = tuple[int, bytes]
"""A version and the routes, pickled once for all clients."""


@ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1, max_concurrency=10_000)
class Router:
    def __init__(self, store: PoolStore) -> None:
        self._workers = WorkerGroup(store)
        self._watchers: dict[str, asyncio.Task[None]] = {}
        self._routes: dict[str, Route] = {}
        self._table: Table = 0, b""
        self._published_routes: list[Route] | None = None
        self._waiting_clients, self._clients = Counter[str](), Counter[str]()  # by node
        self._discovered_at = 0.0
        self._published = asyncio.Event()
        self._publisher: asyncio.Task[None] | None = None
        # A named pool's workers have no owner, so they may be started from here.
        this = ray.get_runtime_context().current_actor
        self._growth = store.detached and Growth(self._workers, this, lambda: True)

    async def store(self) -> PoolStore:
        return self._workers.store

    async def stop_growing(self) -> None:
        if self._growth:
            await asyncio.to_thread(self._growth.stop)

    async def routes(self) -> list[Route]:
        if self._publisher is None:  # restarted
            await self.refresh()
        return list(self._routes.values())

    async def interval_s(self) -> float:
        return intervals.publish_interval_s(len(self._routes), self._clients.total())

    async def refresh(self) -> Table:
        """Look for workers now, and hear from each before answering."""
        self._discovered_at = time.monotonic()
        names = await asyncio.to_thread(self._workers.names)
        for name in self._watchers.keys() - set(names):
            self._watchers.pop(name).cancel()
            self._routes.pop(name, None)
        await asyncio.gather(*(self._adopt(name) for name in names if name not in self._watchers))
        self._publish()
        self._publisher = self._publisher or asyncio.create_task(self._keep_publishing())
        return self._table

    @ray_compat.method(max_task_retries=0)  # or ending the pool would log a failure for each client
    async def table(self, known_version: int, node_id: str) -> Table | None:
        """The next table, or None if nothing has changed for a while."""
        if self._publisher is None:  # restarted
            return await self.refresh()
        if known_version == self._table[0]:
            self._waiting_clients[node_id] += 1
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._published.wait(), LONG_POLL_S)
            self._waiting_clients[node_id] -= 1
        return None if known_version == self._table[0] else self._table

    async def _adopt(self, name: str) -> None:
        with contextlib.suppress(ValueError):  # gone already
            worker = await asyncio.to_thread(self._workers.worker, name)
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
        settings, is_up = self._workers.settings, False

        def mark_silent(stalled: bool = False, **changes: Any) -> None:
            route = self._routes[name]
            self._routes[name] = replace(route, answering=False, stalled=stalled, **changes)

        while True:
            reply = asyncio.wrap_future(worker.status.remote().future())
            try:
                if not await _arrives(reply, SILENCE_S):
                    mark_silent(stalled=is_up)
                    # A busy worker soon answers, on another thread. One that stays silent is
                    # frozen, unless it is still starting.
                    patience_s = settings.lost_timeout_s if is_up else settings.start_timeout_s
                    if not await _arrives(reply, patience_s - SILENCE_S):
                        ray.kill(worker, no_restart=False)
                        if is_up:
                            mark_silent(killed_at=time.time())
                            frozen = self._routes[name]
                            await ray_compat.finish_killing(frozen.pid, frozen.node_id)
                self._routes[name], needs_restart = await reply
                is_up = not needs_restart
                if needs_restart:
                    ray.kill(worker, no_restart=False)
            except RayError:
                mark_silent()
                is_up = False
            await asyncio.sleep(intervals.poll_interval_s(len(self._routes)))

    async def _keep_publishing(self) -> None:
        while True:
            await asyncio.sleep(await self.interval_s())
            self._clients = +self._waiting_clients
            if time.monotonic() - self._discovered_at < DISCOVERY_S:
                self._publish()
                continue
            with contextlib.suppress(RayError):  # the cluster's head may be restarting
                await self.refresh()

    def _publish(self) -> None:
        routes = with_homes([self._routes[name] for name in sorted(self._routes)], self._clients)
        if routes != self._published_routes:
            self._published_routes = routes
            # From the clock, so that a restarted router does not repeat a version.
            self._table = max(time.time_ns(), self._table[0] + 1), pickle.dumps(routes)
            self._published.set()
            self._published = asyncio.Event()


async def _arrives(reply: asyncio.Future[Any], timeout_s: float) -> bool:
    return bool((await asyncio.wait([reply], timeout=timeout_s))[0])
