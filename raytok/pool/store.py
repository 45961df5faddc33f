"""Carries the tokenizer to the workers, so that they need neither the hub nor a shared disk."""

import pickle
from dataclasses import dataclass
from typing import Any

import ray
from ray import cloudpickle
from ray.experimental import internal_kv

from raytok.errors import PoolError
from raytok.loading.spec import Spec
from raytok.settings import Settings


@dataclass(frozen=True)
class Shipment:
    namespace: str
    """The Ray namespace that holds this pool's actors and notes, and nothing else."""
    settings: Settings
    spec_bytes: int
    pickled_ref: bytes | None
    """Of the spec, in the object store. Pickled, it stays there for workers that restart, as long
    as the pool's creator lives. A pool that must outlive its creator has None here, and keeps the
    spec in a note."""

    @classmethod
    def send(cls, spec: Spec, namespace: str, settings: Settings, lasting: bool) -> "Shipment":
        pickled_ref = None if lasting else cloudpickle.dumps(ray.put(spec))
        return cls(namespace, settings, len(spec.json), pickled_ref)

    @property
    def lasting(self) -> bool:
        return self.pickled_ref is None

    def deposit(self, spec: Spec) -> None:
        """Call once the pool's name is ours."""
        self.discard()  # what an earlier pool of this name left if it was killed
        if self.lasting:
            self.write_note("spec", spec)

    def receive(self) -> Spec:
        if self.pickled_ref:
            return ray.get(pickle.loads(self.pickled_ref))  # type: ignore[no-any-return]
        if (spec := self.read_note("spec")) is None:
            raise PoolError("the pool is still starting, or has been shut down")
        return spec  # type: ignore[no-any-return]

    # Notes are kept in the cluster's key-value store, and so outlast any actor.

    def write_note(self, name: str, value: object) -> None:
        internal_kv._internal_kv_put(name, pickle.dumps(value), namespace=self.namespace)

    def read_note(self, name: str) -> Any:
        content = internal_kv._internal_kv_get(name, namespace=self.namespace)
        return None if content is None else pickle.loads(content)

    def discard(self) -> None:
        internal_kv._internal_kv_del("", del_by_prefix=True, namespace=self.namespace)
