"""Pickles a `Core` inside an object that is sent often. A process starts its engines only once."""

import pickle
from functools import lru_cache
from typing import Any, NamedTuple, cast

import pyarrow as pa

from raytok.core.core import Core

MAX_TOKENIZERS = 4


class Traveller(NamedTuple):
    """It arrives as the `Core`."""

    core: Core

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, _packed(self.core)


@lru_cache(MAX_TOKENIZERS)
def _packed(core: Core) -> tuple[bytes, int]:
    whole = pickle.dumps(core)
    return pa.compress(whole, "zstd", asbytes=True), len(whole)


@lru_cache(MAX_TOKENIZERS)
def _arrive(packed: bytes, size: int) -> Core:
    return cast(Core, pickle.loads(pa.decompress(packed, size, "zstd")))
