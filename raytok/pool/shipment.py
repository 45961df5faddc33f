"""Carries the tokenizer to the workers, so that they need neither the hub nor a shared disk."""

import pickle
from dataclasses import dataclass

import ray
from ray import cloudpickle
from ray.experimental import internal_kv

from raytok.errors import PoolError
from raytok.settings import Settings
from raytok.spec.spec import Spec

_KEY = b"spec"


@dataclass(frozen=True)
class Shipment:
    namespace: str
    """The Ray namespace that holds this pool's actors, and nothing else."""
    settings: Settings
    pickled_ref: bytes | None
    """Of the spec, in the object store. Pickled, it stays there for workers that restart, as long
    as the pool's creator lives. A pool that must outlive its creator has None here, and keeps the
    spec in the cluster's key-value store."""

    @classmethod
    def send(cls, spec: Spec, namespace: str, settings: Settings, lasting: bool) -> "Shipment":
        return cls(namespace, settings, None if lasting else cloudpickle.dumps(ray.put(spec)))

    @property
    def lasting(self) -> bool:
        return self.pickled_ref is None

    def deposit(self, spec: Spec) -> None:
        """Call once the pool's name is ours."""
        if self.lasting:
            internal_kv._internal_kv_put(_KEY, pickle.dumps(spec), namespace=self.namespace)

    def receive(self) -> Spec:
        if self.pickled_ref:
            return ray.get(pickle.loads(self.pickled_ref))  # type: ignore[no-any-return]
        if (content := internal_kv._internal_kv_get(_KEY, namespace=self.namespace)) is None:
            raise PoolError("the pool is still starting, or has been shut down")
        return pickle.loads(content)  # type: ignore[no-any-return]

    def discard(self) -> None:
        if self.lasting:
            internal_kv._internal_kv_del(_KEY, namespace=self.namespace)
