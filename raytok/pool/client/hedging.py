"""Awaits a request's answer, and sends it to another worker too if its own falls silent.

The first call is not given up. Its worker may only be slow to answer the router, because of this
very request, and the next would then be no quicker.
"""

import asyncio
from functools import partial
from typing import Any

from ray.exceptions import RayError

from raytok.core.prompt import PrefixHashes
from raytok.pool.client.dispatcher import Call, Dispatcher, NoWorker
from raytok.pool.client.retry import MAX_ATTEMPTS, Retry
from raytok.pool.intervals import POLL_S
from raytok.pool.protocol import Request

MAX_ON_LOOP_BYTES = 256 * 1024
"""Sending more would hold the event loop up, so a thread does it."""


class Frozen(NoWorker):
    """Its workers are silent, and no other answers."""


class WorkerFailed(Exception):
    """The request may be sent again."""


async def answer_to(
    request: Request,
    dispatcher: Dispatcher,
    retry: Retry,
    prefix_hashes: PrefixHashes = (),
    outlasts_restarts: bool = False,
) -> Any:
    calls: dict[asyncio.Future[Any], Call] = {}
    needs_thread = request.nbytes > MAX_ON_LOOP_BYTES or dispatcher.is_remote
    try:
        while True:
            if all(dispatcher.is_stalled(call.worker) for call in calls.values()):
                if not calls or (dispatcher.answering() and len(calls) < MAX_ATTEMPTS):
                    route = dispatcher.choose(request.nbytes, prefix_hashes)
                    send = partial(dispatcher.send_to, route, request, outlasts_restarts)
                    call = await asyncio.to_thread(send) if needs_thread else send()
                    calls[reply := asyncio.wrap_future(call.ref.future())] = call
                    reply.add_done_callback(_ignore)
                elif not outlasts_restarts:
                    raise Frozen("no worker answers")
            done, _ = await asyncio.wait(calls, timeout=POLL_S, return_when=asyncio.FIRST_COMPLETED)
            for reply in done:
                call = calls.pop(reply)
                try:
                    return reply.result()
                except RayError as error:
                    retry.after(call.worker, error)
                    if not calls:
                        raise WorkerFailed from error
    finally:
        for call in calls.values():
            if dispatcher.is_stalled(call.worker):  # or `close` would wait for it
                dispatcher.forget(call.ref)


def _ignore(reply: asyncio.Future[Any]) -> None:
    """Or asyncio would log the error of a call that another has overtaken."""
    if not reply.cancelled():
        reply.exception()
