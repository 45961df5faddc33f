"""What a request must pass before it is parsed: the key, its own size, and room in the server."""

import asyncio
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from fastapi import HTTPException, Request
from starlette.requests import ClientDisconnect

from raytok.errors import Overloaded, SettingsError
from raytok.pool.client.dispatcher import CALL_OVERHEAD_BYTES

BODY_TIMEOUT_S = 60
BODIES_HELD = 8
"""The server holds as many bytes as this many of the largest bodies."""


@dataclass(frozen=True)
class Rules:
    api_key: str | None
    max_body_bytes: int
    max_model_len: int | None
    trust_request_chat_template: bool

    def __post_init__(self) -> None:
        if self.api_key is not None and not (self.api_key.isascii() and self.api_key.strip()):
            raise SettingsError("the API key must be ASCII, and not blank")


class Guard:
    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._room_bytes = BODIES_HELD * (rules.max_body_bytes + CALL_OVERHEAD_BYTES)

    async def check_key(self, request: Request) -> None:
        if self._rules.api_key is None:
            return
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        matches = secrets.compare_digest(key.strip().encode(), self._rules.api_key.strip().encode())
        if scheme.lower() != "bearer" or not matches:
            raise HTTPException(
                401, "send the API key as Authorization: Bearer KEY", {"WWW-Authenticate": "Bearer"}
            )

    @asynccontextmanager
    async def body(self, request: Request) -> AsyncIterator[bytearray]:
        """It counts against the server's room as it arrives, and until the block ends."""
        content, held = bytearray(), 0
        try:
            self._check_size(int(request.headers.get("content-length", 0)))
            held += self._reserve(CALL_OVERHEAD_BYTES)
            try:
                async with asyncio.timeout(BODY_TIMEOUT_S):
                    async for chunk in request.stream():
                        self._check_size(len(content) + len(chunk))
                        held += self._reserve(len(chunk))
                        content += chunk
            except (TimeoutError, ClientDisconnect):
                raise HTTPException(408, f"the body did not arrive in {BODY_TIMEOUT_S} s") from None
            yield content
        finally:
            self._room_bytes += held

    def _check_size(self, nbytes: int) -> None:
        if nbytes > (limit := self._rules.max_body_bytes):
            raise HTTPException(413, f"the body is over --max-body-bytes={limit}")

    def _reserve(self, nbytes: int) -> int:
        if nbytes > self._room_bytes:
            raise Overloaded("the server holds too many requests; try again shortly")
        self._room_bytes -= nbytes
        return nbytes
