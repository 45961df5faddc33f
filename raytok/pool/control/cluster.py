"""Joins the Ray that is running, or starts a private one."""

import logging
import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

import ray
from ray._private import node, ray_constants, services, state, worker

from raytok.errors import PoolError
from raytok.pool.control.placement import Node

MAX_WORKERS_PER_CORE = 2
"""On a private Ray. More than one can pay when they wait for slow storage."""

CONNECT_TIMEOUT_S = 10

_lock = threading.Lock()
_pools_using_our_ray = 0


@contextmanager
def connection(address: str | None, **resources: int) -> Iterator[None]:
    """A Ray that is started or joined here is left when the last pool that uses it closes."""
    global _pools_using_our_ray
    with _lock:
        ours = not ray.is_initialized() or _pools_using_our_ray > 0
        if not ray.is_initialized():
            _connect(address, resources)
        _pools_using_our_ray += ours
    try:
        yield
    finally:
        with _lock:
            _pools_using_our_ray -= ours
            if ours and not _pools_using_our_ray:
                ray.shutdown()


def private_resources(
    gpu_workers: int | None, cpu_workers: int | None, emulated: bool
) -> dict[str, int]:
    """What a private Ray must claim to have, beyond what it finds, for the workers asked for."""
    cores, resources = os.cpu_count() or 1, {}
    if cpu_workers and cores < cpu_workers <= MAX_WORKERS_PER_CORE * cores:
        resources["num_cpus"] = cpu_workers
    if gpu_workers and emulated:
        resources["num_gpus"] = gpu_workers
    return resources


def is_running(address: str | None = None) -> bool:
    """In this process, at `address` or `RAY_ADDRESS`, or from `ray start` on this machine."""
    return bool(ray.is_initialized() or address or services.canonicalize_bootstrap_address(None))


def _connect(address: str | None, resources: dict[str, int]) -> None:
    doing = "connect to Ray"
    try:
        if is_running(address):
            _check_reachable(address or os.environ.get("RAY_ADDRESS") or "auto")
            ray.init(address, logging_level=logging.ERROR)
            return
        doing = "start a private Ray"
        with private_defaults():
            ray.init(
                "local",
                include_dashboard=False,
                logging_level=logging.ERROR,
                log_to_driver=False,
                **resources,
            )
    except Exception as error:  # some of Ray's are of no narrower class
        raise PoolError(f"cannot {doing}: {error}") from error


def _check_reachable(address: str) -> None:
    """Ray itself would retry a mistyped address for minutes."""
    if address in ("auto", "local"):
        return
    host, _, port = address.rpartition(":")
    if "://" in address or not port.isdigit():
        raise ValueError(f"the address is {address!r}; expected the head's HOST:PORT, or auto")
    try:
        socket.create_connection((host.strip("[]"), int(port)), CONNECT_TIMEOUT_S).close()
    except (OSError, OverflowError) as error:
        raise ConnectionError(f"nothing answers at {address}: {error}") from None


@contextmanager
def private_defaults() -> Iterator[None]:
    """Makes a Ray that starts now listen on loopback and contact no one.

    Even with the dashboard and usage statistics off, Ray starts the dashboard's process, which
    asks cloud metadata addresses who hosts it. There is no option for that.
    """
    variables = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    with (
        mock.patch.dict(os.environ, variables),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        mock.patch.object(node.Node, "start_api_server", lambda *args, **options: None),
        # Under `uv run` Ray would upload the working folder, and build each worker an environment.
        mock.patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),
    ):
        yield


def nodes() -> list[Node]:
    totals = state.total_resources_per_node()
    return [
        Node(
            node_id,
            cpus=int(totals[node_id].get("CPU", 0)),
            gpus=int(totals[node_id].get("GPU", 0)),
            free_cpus=int(free.get("CPU", 0)),
            free_gpus=free.get("GPU", 0),
            free_memory_bytes=int(free.get("memory", 0)),
        )
        for node_id, free in sorted(state.available_resources_per_node().items())
        if node_id in totals
    ]


def use_card(card: int) -> None:
    """Make one of this node's cards the only one that this process sees, as Ray would have."""
    visible = worker.global_worker.original_visible_accelerator_ids.get("GPU")
    os.environ["CUDA_VISIBLE_DEVICES"] = str(visible[card] if visible else card)
