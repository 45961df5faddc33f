"""Closes connections that make no progress, or whose header never ends. uvicorn would not."""

import asyncio
from typing import Any

from uvicorn.protocols.http.auto import AutoHTTPProtocol

from raytok.server.limits import Limits

MAX_HEADER_BYTES = 64 * 1024
_TOO_LARGE = b"HTTP/1.1 431 Request Header Fields Too Large\r\nContent-Length: 0\r\n\r\n"


def protocol_for(limits: Limits) -> type[asyncio.Protocol]:
    class Connection(AutoHTTPProtocol):  # type: ignore[misc, valid-type]
        _header_bytes = 0
        _header_timer: asyncio.TimerHandle
        _reply_timer: asyncio.TimerHandle | None = None

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            transport.set_write_buffer_limits(0)  # so that any unsent byte pauses writing
            self._await_header()

        def data_received(self, data: bytes) -> None:
            if self.cycle is None or not self.cycle.more_body:
                self._header_bytes += len(data)
            earlier = self.cycle
            super().data_received(data)
            if self.cycle is not earlier:  # a header has ended
                self._header_bytes = 0
            elif self._header_bytes > MAX_HEADER_BYTES:
                self.transport.write(_TOO_LARGE)
                self.transport.close()

        def on_response_complete(self) -> None:
            self._header_timer.cancel()
            self._await_header()
            super().on_response_complete()

        def _await_header(self) -> None:
            self._header_timer = self.loop.call_later(limits.header_timeout_s, self._close_if_idle)

        def _close_if_idle(self) -> None:
            if self.cycle is None or self.cycle.response_complete:
                self.transport.close()

        def pause_writing(self) -> None:
            super().pause_writing()
            self._reply_timer = self.loop.call_later(limits.reply_timeout_s, self.transport.abort)

        def resume_writing(self) -> None:
            super().resume_writing()
            if self._reply_timer:
                self._reply_timer.cancel()

        def connection_lost(self, error: Exception | None) -> None:
            for timer in filter(None, (self._header_timer, self._reply_timer)):
                timer.cancel()
            super().connection_lost(error)

    return Connection
