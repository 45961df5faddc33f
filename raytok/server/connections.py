"""Closes connections that make no progress. uvicorn would hold them for ever."""

import asyncio
from typing import Any

from uvicorn.protocols.http.auto import AutoHTTPProtocol

from raytok.server.limits import Limits


def protocol_for(limits: Limits) -> type[asyncio.Protocol]:
    class Connection(AutoHTTPProtocol):  # type: ignore[misc, valid-type]
        _header_timer: asyncio.TimerHandle
        _reply_timer: asyncio.TimerHandle | None = None

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            transport.set_write_buffer_limits(0)  # so that any unsent byte pauses writing
            self._await_header()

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
