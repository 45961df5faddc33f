"""The server's process: its socket, its pool, and how it ends."""

import asyncio
import contextlib
import ipaddress
import logging
import signal
import socket
import sys
import time

import uvicorn

from raytok.errors import PoolError, SettingsError
from raytok.loading.spec import Spec
from raytok.pool.control.deployment import NameTaken
from raytok.pool.pool import Pool
from raytok.server.limits import Rules
from raytok.server.routes import make_app
from raytok.settings import Settings

logger = logging.getLogger("raytok")

DRAIN_S = 25
"""How long requests under way get after SIGTERM. Kubernetes waits 30 s by default."""


def bind(host: str, port: int) -> socket.socket:
    """It refuses connections until `run`, so no client waits for a pool that is starting."""
    with contextlib.ExitStack() as on_failure:
        try:
            family, kind, protocol, _, address = socket.getaddrinfo(
                host, port, type=socket.SOCK_STREAM
            )[0]
            listener = on_failure.enter_context(socket.socket(family, kind, protocol))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
        except (OSError, UnicodeError) as error:
            raise SettingsError(f"cannot listen on {host} port {port}: {error}") from None
        on_failure.pop_all()
    return listener


def join_or_start(
    spec: Spec | None,
    name: str | None,
    address: str | None,
    gpu_workers: int | None,
    cpu_workers: int | None,
) -> Pool:
    """Several servers may start at once, and all but one then find the name taken."""
    deadline = time.monotonic() + Settings().start_timeout_s
    while True:
        try:
            if name is not None:
                return _checked(Pool.connect(name, address=address), name, spec)
        except PoolError:
            if spec is None:
                raise
        try:
            assert spec is not None
            return Pool(spec, gpu_workers, cpu_workers, name=name, address=address)
        except NameTaken:
            if time.monotonic() > deadline:
                raise
            time.sleep(1)


def _checked(pool: Pool, name: str, spec: Spec | None) -> Pool:
    if spec is not None and spec.fingerprint != pool._spec.fingerprint:
        pool.close()
        raise SettingsError(f"the pool {name!r} serves {pool._spec.name}, not {spec.name}")
    return pool


def run(pool: Pool, listener: socket.socket, rules: Rules) -> None:
    """Returns after SIGTERM or Ctrl-C, once the requests under way have been answered."""
    config = uvicorn.Config(
        make_app(pool, rules), log_level="warning", ws="none", timeout_graceful_shutdown=DRAIN_S
    )
    server = uvicorn.Server(config)
    # uvicorn raises the signal again when it is done, and Ray's handler would then exit at once.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, server.handle_exit)

    listener.listen(config.backlog)
    host, port = listener.getsockname()[:2]
    if rules.api_key is None and not ipaddress.ip_address(host).is_loopback:
        logger.warning(f"anyone who can reach {host} may use this server; pass --api-key")
    place = f"[{host}]" if ":" in host else host
    print(f"raytok: serving {pool._spec.name} at http://{place}:{port}", file=sys.stderr)
    asyncio.run(server.serve([listener]))
