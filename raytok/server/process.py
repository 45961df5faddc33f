"""The server's process: its socket, and how it ends."""

import asyncio
import contextlib
import ipaddress
import signal
import socket
import sys
from collections.abc import Sequence

import uvicorn

from raytok.errors import SettingsError
from raytok.options import option
from raytok.server.connections import protocol_for
from raytok.server.limits import Limits
from raytok.server.routes import make_app
from raytok.server.service import Service

DRAIN_S = 25
"""How long requests under way get after SIGTERM. Kubernetes waits 30 s by default."""


def bind(host: str, port: int, may_be_reached: bool = False) -> socket.socket:
    """It refuses connections until `run`, so no client waits for a pool that is starting."""
    with contextlib.ExitStack() as on_failure:
        try:
            family, kind, protocol, _, address = socket.getaddrinfo(
                host, port, type=socket.SOCK_STREAM
            )[0]
            if not may_be_reached and not ipaddress.ip_address(address[0]).is_loopback:
                raise SettingsError(
                    f"anyone who can reach {host} could use this server; pass "
                    f"{option('api_key', ...)}, or {option('no_api_key', True)} to allow that"
                )
            listener = on_failure.enter_context(socket.socket(family, kind, protocol))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
        except (OSError, UnicodeError) as error:
            raise SettingsError(f"cannot listen on {host} port {port}: {error}") from None
        on_failure.pop_all()
    return listener


def make_server(services: Sequence[Service], limits: Limits) -> uvicorn.Server:
    config = uvicorn.Config(
        make_app(services, limits),
        http=protocol_for(limits),
        ws="none",
        log_level="warning",
        timeout_graceful_shutdown=DRAIN_S,
    )
    return uvicorn.Server(config)


def run(services: Sequence[Service], listener: socket.socket, limits: Limits) -> None:
    """Returns after SIGTERM or Ctrl-C, once the requests under way have been answered."""
    server = make_server(services, limits)
    # uvicorn raises the signal again when it is done, and Ray's handler would then exit at once.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, server.handle_exit)

    listener.listen(server.config.backlog)
    host, port = listener.getsockname()[:2]
    place = f"[{host}]" if ":" in host else host
    names = ", ".join(service.spec.name for service in services)
    print(f"raytok: serving {names} at http://{place}:{port}", file=sys.stderr)
    asyncio.run(server.serve([listener]))
