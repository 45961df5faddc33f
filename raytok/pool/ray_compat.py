"""Everything that raytok uses of Ray beyond its public interface.

`tests/pool/test_ray_compat.py` names what a new Ray has moved. Run it before raising the bound on
Ray in `pyproject.toml`.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from ray._private import node, ray_constants, services, state, worker
from ray.experimental import internal_kv

Resources = dict[str, float]

_PRIVATE_VARIABLES = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}


@contextmanager
def private_defaults() -> Iterator[None]:
    """Makes a Ray that starts now listen on loopback and contact no one. Ray has no options for
    these."""
    replacements = [
        (ray_constants, "ENABLE_RAY_CLUSTER", False),
        # Even with the dashboard and usage statistics off, Ray starts the dashboard's process,
        # which asks cloud metadata addresses who hosts it.
        (node.Node, "start_api_server", lambda *arguments, **options: None),
        # It has no autoscaler, and sends no logs to the driver. Each would cost a second of CPU.
        (node.Node, "start_monitor", lambda *arguments, **options: None),
        (node.Node, "start_log_monitor", lambda *arguments, **options: None),
        # Under `uv run` Ray would upload the working folder, and build each worker an environment.
        (ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),
    ]
    with ExitStack() as undo:
        for owner, name, value in replacements:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        undo.callback(_restore_variables, os.environ.copy())  # `ray.init` sets some too
        os.environ.update(_PRIVATE_VARIABLES)
        yield


def _restore_variables(variables: dict[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)


def default_address() -> str | None:
    """That of `RAY_ADDRESS`, or of the Ray that `ray start` left on this machine."""
    address: str | None = services.canonicalize_bootstrap_address(None)
    return address


def node_resources() -> dict[str, tuple[Resources, Resources]]:
    """What each live node has in all, and what it has free."""
    totals, free = state.total_resources_per_node(), state.available_resources_per_node()
    return {node_id: (totals[node_id], free[node_id]) for node_id in totals.keys() & free.keys()}


def node_cards() -> list[str] | None:
    """This node's `CUDA_VISIBLE_DEVICES`, before Ray narrowed it for this process."""
    cards: list[str] | None = worker.global_worker.original_visible_accelerator_ids.get("GPU")
    return cards


# The cluster's key-value store, which outlasts any actor.


def put_value(namespace: str, key: str, value: bytes) -> None:
    internal_kv._internal_kv_put(key, value, namespace=namespace)


def get_value(namespace: str, key: str) -> bytes | None:
    value: bytes | None = internal_kv._internal_kv_get(key, namespace=namespace)
    return value


def delete_values(namespace: str) -> None:
    internal_kv._internal_kv_del("", del_by_prefix=True, namespace=namespace)
