"""Finds or starts the pool behind a server. Nothing else in the server knows Ray."""

import time

from raytok.errors import PoolError, SettingsError
from raytok.loading.spec import Spec
from raytok.pool.control.deployment import NameTaken
from raytok.pool.pool import Pool, client_of
from raytok.settings import Settings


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
    served = client_of(pool).spec
    if spec is not None and spec.fingerprint != served.fingerprint:
        pool.close()
        raise SettingsError(f"the pool {name!r} serves {served.name}, not {spec.name}")
    return pool
