"""What a server needs of a tokenizer, whether a pool is behind it or this process's threads."""

import asyncio
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from raytok.chat.request import Chat, Prompt
from raytok.core.core import Core
from raytok.loading.reference import Reference
from raytok.loading.spec import Spec
from raytok.settings import Settings
from raytok.tokens import Ids, TokenIds

Result = TypeVar("Result")

MAX_ON_LOOP_BYTES = 16 * 1024
"""Work on more would hold the event loop up for longer than handing it to a thread does."""


class Service(Protocol):
    """Its coroutines never hold the event loop up, and raise no errors but raytok's."""

    spec: Spec
    settings: Settings

    @property
    def reference(self) -> Reference: ...

    async def encode(self, prompt: Prompt | Chat) -> TokenIds: ...

    async def decode(self, ids: Ids) -> str: ...

    def live_workers(self) -> int:
        """One that is silent counts until it has died or has been given up as frozen."""

    def reports(self) -> dict[str, dict[str, Any]]:
        """Each worker's metrics, by its name. This may wait for them."""


class LocalService:
    """A `Tokenizer`'s engines, as a `Service`."""

    def __init__(self, core: Core) -> None:
        self.core, self.spec, self.settings = core, core.spec, core.settings
        self.reference = core.reference

    async def encode(self, prompt: Prompt | Chat) -> TokenIds:
        # A template that the request brings is a stranger's program, so its size says little.
        if isinstance(prompt, Chat) and prompt.template is not None:
            return TokenIds(await asyncio.to_thread(self.core.encode_prompt, prompt))
        return TokenIds(await off_loop_if_large(prompt.nbytes, self.core.encode_prompt, prompt))

    async def decode(self, ids: Ids) -> str:
        return await off_loop_if_large(ids.nbytes, self.core.decoder.decode, ids, False)

    def live_workers(self) -> int:
        return 1

    def reports(self) -> dict[str, dict[str, Any]]:
        return {"local": self.core.metrics()}


async def off_loop_if_large(
    nbytes: int, function: Callable[..., Result], *arguments: Any
) -> Result:
    if nbytes <= MAX_ON_LOOP_BYTES:
        return function(*arguments)
    return await asyncio.to_thread(function, *arguments)
