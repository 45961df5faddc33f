"""`encode_async`: local when short, batched when not, and retried when a worker fails."""

import asyncio
import threading
import weakref
from collections import deque
from collections.abc import Coroutine
from functools import partial
from itertools import pairwise
from typing import Any

from ray.exceptions import RayError, RayTaskError

from raytok.errors import PoolError
from raytok.frontend.core import Core
from raytok.frontend.request import Prompt, Shape
from raytok.loading.reference import Reference
from raytok.loading.spec import Spec
from raytok.pool.client.dispatcher import CALL_OVERHEAD_BYTES, Dispatcher
from raytok.pool.client.policy import NOMINAL_COSTS
from raytok.pool.worker.answers import Bundle
from raytok.pool.worker.batcher import MAX_BATCH_ITEMS
from raytok.settings import Settings
from raytok.tokens import TokenIds

MAX_BUNDLE_BYTES = 256 * 1024
"""A larger prompt travels alone, and is routed by its own size."""
MAX_ON_LOOP_PARTS = 4096
MAX_ON_LOOP_ITEMS = 256 * 1024
"""Even checking and sending a longer prompt would hold the event loop up, so a thread does it."""
BUNDLES_PER_WORKER = 2
"""One that it is encoding, and one on the way."""

Waiter = tuple[Prompt, asyncio.Future[TokenIds]]


class AsyncEncoder:
    def __init__(self, spec: Spec, dispatcher: Dispatcher) -> None:
        self._spec, self.dispatcher = spec, dispatcher
        self.local: Core | None = None
        self._local_bytes = 0.0
        self._loading = threading.Lock()
        self._bundlers: weakref.WeakKeyDictionary[Any, _Bundler] = weakref.WeakKeyDictionary()

    def adopt(self, core: Core) -> None:
        """Use this engine for short prompts. A slower one gets as much shorter ones."""
        slowness = NOMINAL_COSTS[core.engine.kind].byte_s / NOMINAL_COSTS["cpu"].byte_s
        self.local, self._local_bytes = core, self.dispatcher.settings.local_bytes / slowness

    async def encode(self, given: Any, shape: Shape) -> TokenIds:
        if _is_long(given):
            prompt = await asyncio.to_thread(Prompt.of, given, shape)
        else:
            prompt = Prompt.of(given, shape)
        if self.local and prompt.nbytes < self._local_bytes:
            return TokenIds(self.local.encode_request(prompt))
        if self._pool_is_gone():
            return await self._encode_here(prompt)
        loop = asyncio.get_running_loop()
        bundler = self._bundlers.get(loop) or self._bundlers.setdefault(loop, _Bundler(self))
        self.dispatcher.admit(prompt.nbytes, bundler.waiting_bytes)
        return await bundler.add(prompt, loop)

    async def retry(self, prompt: Prompt, failed: str) -> TokenIds:
        """Alone, and as an ordinary request, which waits out a restart and cannot crash workers
        for ever. So a prompt that kills workers is never run in the caller's process."""
        if not self._pool_is_gone(even_if_silent=False):
            try:
                route = self.dispatcher.choose(prompt.nbytes, avoid=[failed])
                call = await asyncio.to_thread(
                    self.dispatcher.send_to, route, "request", prompt, prompt.nbytes
                )
                return TokenIds(await asyncio.wrap_future(call.ref.future()))
            except RayTaskError as error:
                raise error.cause from None
            except (RayError, PoolError):
                pass
        return await self._encode_here(prompt)

    def _pool_is_gone(self, even_if_silent: bool = True) -> bool:
        usable = self.dispatcher.policy.usable
        return self.dispatcher.closed or not usable or (even_if_silent and not usable[0].answering)

    async def _encode_here(self, prompt: Prompt) -> TokenIds:
        def encode() -> TokenIds:
            with self._loading:
                self.local = self.local or local_core(self._spec, self.dispatcher.settings)
            return TokenIds(self.local.encode_request(prompt))

        return await asyncio.to_thread(encode)


def local_core(spec: Spec, settings: Settings, reference: Reference | None = None) -> Core:
    core = Core.without_cuda(spec, settings, reference)
    core.warm_up()
    return core


def _is_long(given: Any) -> bool:
    if isinstance(given, str):
        return len(given) > MAX_ON_LOOP_ITEMS
    parts = given if isinstance(given, list | tuple) else [given]
    if len(parts) > MAX_ON_LOOP_PARTS:
        return True
    return sum(len(part) for part in parts if isinstance(part, str | list)) > MAX_ON_LOOP_ITEMS


class _Bundler:
    """One event loop's prompts. What gathers while the workers are busy goes in the next call."""

    def __init__(self, encoder: AsyncEncoder) -> None:
        self._encoder, self._dispatcher = encoder, encoder.dispatcher
        self._queue: deque[Waiter] = deque()
        self._tasks: set[asyncio.Task[None]] = set()
        self._bundles_out = 0
        self.waiting_bytes = 0

    def add(self, prompt: Prompt, loop: asyncio.AbstractEventLoop) -> asyncio.Future[TokenIds]:
        waiter = prompt, loop.create_future()
        self.waiting_bytes += prompt.nbytes + CALL_OVERHEAD_BYTES
        if prompt.nbytes > MAX_BUNDLE_BYTES:
            self._spawn(self._send([waiter]))
        else:
            if not self._queue:
                loop.call_soon(self._flush)  # after the tasks that are ready now have added theirs
            self._queue.append(waiter)
        return waiter[1]

    def _flush(self) -> None:
        room = BUNDLES_PER_WORKER * max(len(self._dispatcher.policy.usable), 1)
        while self._queue and self._bundles_out < room:
            bundle: list[Waiter] = []
            nbytes = 0
            while self._queue and nbytes < MAX_BUNDLE_BYTES and len(bundle) < MAX_BATCH_ITEMS:
                bundle.append(self._queue.popleft())
                nbytes += bundle[-1][0].nbytes
            self._bundles_out += 1
            self._spawn(self._send(bundle)).add_done_callback(self._bundle_returned)

    def _bundle_returned(self, _: object) -> None:
        self._bundles_out -= 1
        self._flush()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    async def _send(self, waiters: list[Waiter]) -> None:
        self.waiting_bytes -= sum(prompt.nbytes + CALL_OVERHEAD_BYTES for prompt, _ in waiters)
        if not (waiters := [waiter for waiter in waiters if not waiter[1].cancelled()]):
            return
        prompts, worker = [prompt for prompt, _ in waiters], ""
        largest, nbytes = max(prompts, key=_size), sum(map(_size, prompts))
        try:
            route = self._dispatcher.choose(nbytes, largest.landmarks())
            worker = route.name
            bundle = Bundle.of(prompts)
            send = partial(self._dispatcher.send_to, route, "request_once", bundle, nbytes)
            call = await asyncio.to_thread(send) if nbytes > MAX_ON_LOOP_ITEMS else send()
            ids, offsets = await asyncio.wrap_future(call.ref.future())
        except Exception:  # the worker failed, or one of the prompts did
            for waiter in waiters:
                self._spawn(self._retry(waiter, worker))
            return
        for (_, future), (start, stop) in zip(waiters, pairwise(offsets), strict=True):
            _resolve(future, TokenIds(ids[start:stop]))

    async def _retry(self, waiter: Waiter, failed: str) -> None:
        try:
            _resolve(waiter[1], await self._encoder.retry(waiter[0], failed))
        except Exception as error:
            _resolve(waiter[1], error)


def _size(prompt: Prompt) -> int:
    return prompt.nbytes


def _resolve(future: asyncio.Future[TokenIds], outcome: TokenIds | BaseException) -> None:
    if future.cancelled():
        return
    if isinstance(outcome, BaseException):
        future.set_exception(outcome)
    else:
        future.set_result(outcome)
