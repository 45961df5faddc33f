"""What a server needs of a tokenizer, whether a pool is behind it or this process's threads."""

import asyncio
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from raytok.chat.request import Chat
from raytok.core.calls import Call
from raytok.core.prompt import MAX_ON_LOOP_BYTES, Prompt
from raytok.loading.reference import Reference
from raytok.loading.spec import Spec
from raytok.settings import Settings
from raytok.tokens import Ids, TokenIds

Result = TypeVar("Result")


class Service(Protocol):
    """Its coroutines never hold the event loop up, and raise no errors but raytok's."""

    spec: Spec
    settings: Settings

    @property
    def reference(self) -> Reference: ...

    async def encode(self, prompt: Prompt | Chat) -> TokenIds: ...

    async def decode(self, ids: Ids) -> str: ...

    async def run(self, call: Call[Result]) -> Result: ...

    def live_workers(self) -> int:
        """One that is silent counts until it has died or has been given up as frozen."""

    def reports(self) -> dict[str, dict[str, Any]]:
        """Each worker's metrics, by its name. This may wait for them."""


async def off_loop_if_large(
    nbytes: int, function: Callable[..., Result], *arguments: Any
) -> Result:
    if nbytes <= MAX_ON_LOOP_BYTES:
        return function(*arguments)
    return await asyncio.to_thread(function, *arguments)
