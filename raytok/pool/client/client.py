"""One process's connection to a pool. `Pool` is a shell around it, and so is the HTTP server."""

import asyncio
from typing import Any

from ray.exceptions import RayError, RayTaskError

from raytok.chat.request import Chat
from raytok.core.core import Core
from raytok.core.prompt import MAX_ON_LOOP_BYTES, Prompt
from raytok.errors import PoolError
from raytok.forks import lazy
from raytok.loading.reference import Reference
from raytok.pool.client.asynchronous import AsyncEncoder
from raytok.pool.client.dispatcher import Dispatcher
from raytok.pool.control.deployment import Deployment
from raytok.pool.protocol import Request
from raytok.tokens import Ids, TokenIds


class Client:
    """It is a `Service`."""

    def __init__(self, deployment: Deployment, local: Core | None) -> None:
        """`local` serves the requests that are too short to be worth sending."""
        self.deployment, self.spec, self.settings = deployment, deployment.spec, deployment.settings
        self.dispatcher = Dispatcher(deployment)
        if not self.dispatcher.policy.routes:
            self.dispatcher.close()
            raise PoolError("the pool has no workers: cpu_workers is 0, and no GPU is free")
        self.async_encoder = AsyncEncoder(self.spec, self.dispatcher, local)

    @property
    def local(self) -> Core | None:
        return self.async_encoder.local

    @lazy
    def reference(self) -> Reference:
        local, spec = self.local, self.spec
        return local.reference if local else Reference(spec.json, spec.name, self.settings)

    def send_prompt(self, prompt: Prompt | Chat) -> Any:
        request = Request("encode", prompt, prompt.nbytes)
        return self.dispatcher.send(request, prompt.prefix_hashes())

    def send_decode(self, ids: Ids, skip_special_tokens: bool) -> Any:
        return self.dispatcher.send(Request("decode", ids, ids.nbytes, bool(skip_special_tokens)))

    def ask_workers(self, method: str) -> dict[str, Any]:
        """The replies of those that answer, by name."""
        self.dispatcher.check_open()
        return self.deployment.workers.ask(method, list(self.dispatcher.policy.routes))

    # ---- As a `Service`

    async def encode(self, prompt: Prompt | Chat) -> TokenIds:
        return await self.async_encoder.encode(prompt)

    async def decode(self, ids: Ids) -> str:
        if self.local and ids.nbytes <= MAX_ON_LOOP_BYTES:
            return self.local.decoder.decode(ids, False)
        try:
            return str(await (await asyncio.to_thread(self.send_decode, ids, False)))
        except RayError as error:
            raise error.cause if isinstance(error, RayTaskError) else PoolError(error) from None

    def live_workers(self) -> int:
        routes = self.dispatcher.policy.routes.values()
        return sum(route.answering or route.stalled for route in routes)

    def reports(self) -> dict[str, dict[str, Any]]:
        return self.ask_workers("report") | ({"local": self.local.metrics()} if self.local else {})
