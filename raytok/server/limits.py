"""The server's limits: the key, a request's size, and the memory for requests and replies."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from raytok.core.prompt import CALL_OVERHEAD_BYTES
from raytok.errors import Overloaded, SettingsError
from raytok.loading.spec import Spec

BODIES_HELD = 8
"""The server holds as many bytes as this many of the largest bodies, in requests and replies."""
REPLY_SLICE_BYTES = 256 * 1024


@dataclass(frozen=True)
class Limits:
    api_key: str | None
    max_body_bytes: int
    max_model_len: int | None
    trust_request_chat_template: bool
    header_timeout_s: float = 10
    """From the start of a connection, or the end of a reply, to the end of the next header."""
    body_timeout_s: float = 60
    reply_timeout_s: float = 30
    """How long a client may take none of its reply."""
    trust_control_tokens: bool = False
    drop: frozenset[str] = frozenset()
    model_names: tuple[str, ...] = ()
    """What requests call the models: any names for one tokenizer, or one for each of several."""

    def __post_init__(self) -> None:
        if self.api_key is not None and not (self.api_key.isascii() and self.api_key.strip()):
            raise SettingsError("the API key must be ASCII, and not blank")

    def model_length(self, spec: Spec) -> int | None:
        return self.max_model_len or spec.model_max_length


class Admission:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._room_bytes = BODIES_HELD * (limits.max_body_bytes + CALL_OVERHEAD_BYTES)

    def check_key(self, request: Request) -> None:
        if self._limits.api_key is None:
            return
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        matches = secrets.compare_digest(
            key.strip().encode(), self._limits.api_key.strip().encode()
        )
        if scheme.lower() != "bearer" or not matches:
            raise HTTPException(
                401, "send the API key as Authorization: Bearer KEY", {"WWW-Authenticate": "Bearer"}
            )

    @asynccontextmanager
    async def body(self, request: Request) -> AsyncIterator[bytearray]:
        """It counts against the server's room as it arrives, and until the block ends."""
        self.check_key(request)
        content, held, timeout_s = bytearray(), 0, self._limits.body_timeout_s
        try:
            self._check_size(int(request.headers.get("content-length", 0)))
            held += self._reserve(CALL_OVERHEAD_BYTES)
            try:
                async with asyncio.timeout(timeout_s):
                    async for chunk in request.stream():
                        self._check_size(len(content) + len(chunk))
                        held += self._reserve(len(chunk))
                        content += chunk
            except (TimeoutError, ClientDisconnect):
                raise HTTPException(408, f"the body did not arrive in {timeout_s:g} s") from None
            yield content
        finally:
            self._release(held)

    def reply(self, content: bytes, media_type: str) -> Response:
        """It counts against the room until it has been sent. One that is larger than the room
        passes too, and no other does meanwhile."""
        self._reserve(0)
        self._room_bytes -= len(content)
        return _Reply(content, media_type, self._release)

    def _release(self, nbytes: int) -> None:
        self._room_bytes += nbytes

    def _check_size(self, nbytes: int) -> None:
        if nbytes > (limit := self._limits.max_body_bytes):
            raise HTTPException(413, f"the body is over --max-body-bytes={limit}")

    def _reserve(self, nbytes: int) -> int:
        if nbytes > self._room_bytes:
            raise Overloaded("the server holds too many requests; try again shortly")
        self._room_bytes -= nbytes
        return nbytes


class _Reply(Response):
    """In slices, each of which waits for the one before. Sent whole, it would be left in the
    connection's buffer, where nothing counts it."""

    def __init__(self, content: bytes, media_type: str, release: Callable[[int], None]) -> None:
        super().__init__(content, media_type=media_type)
        self._release = release

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        size = len(self.body)
        try:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            for start in range(0, max(size, 1), REPLY_SLICE_BYTES):
                stop = start + REPLY_SLICE_BYTES
                part = {"body": self.body[start:stop], "more_body": stop < size}
                await send({"type": "http.response.body"} | part)
        finally:
            self._release(size)
