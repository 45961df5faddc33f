"""What every process of a pool can read: its settings, its tokenizer, and a few small values.

So workers need neither the hub nor a shared disk.
"""

import pickle
from dataclasses import dataclass
from typing import Any, Self

import ray
from ray import cloudpickle

from raytok.errors import PoolError
from raytok.loading.spec import Spec
from raytok.pool import ray_compat
from raytok.settings import Settings


@dataclass(frozen=True)
class PoolStore:
    namespace: str
    """The Ray namespace that holds this pool's actors and values, and nothing else."""
    settings: Settings
    spec_bytes: int
    pickled_ref: bytes | None
    """Of the spec, in the object store. Pickled, it stays there for workers that restart, as long
    as the pool's creator lives. A pool that must outlive its creator has None here, and keeps the
    spec among its values."""

    @classmethod
    def create(cls, spec: Spec, namespace: str, settings: Settings, detached: bool) -> Self:
        pickled_ref = None if detached else cloudpickle.dumps(ray.put(spec))
        return cls(namespace, settings, len(spec.json), pickled_ref)

    @property
    def detached(self) -> bool:
        return self.pickled_ref is None

    def initialize(self, spec: Spec) -> None:
        """Call once the pool's name is ours."""
        self.clear()  # what an earlier pool of this name left if it was killed
        if self.detached:
            self.write("spec", spec)

    def read_spec(self) -> Spec:
        if self.pickled_ref:
            return ray.get(pickle.loads(self.pickled_ref))  # type: ignore[no-any-return]
        if (spec := self.read("spec")) is None:
            raise PoolError("the pool is still starting, or has been shut down")
        return spec  # type: ignore[no-any-return]

    def write(self, key: str, value: object) -> None:
        ray_compat.put_value(self.namespace, key, pickle.dumps(value))

    def read(self, key: str) -> Any:
        content = ray_compat.get_value(self.namespace, key)
        return None if content is None else pickle.loads(content)

    def clear(self) -> None:
        ray_compat.delete_values(self.namespace)
