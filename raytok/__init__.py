"""A Ray-distributed tokenizer pool that returns exactly the ids of Hugging Face `tokenizers`.

The names in `__all__` are the public interface. The modules are not.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from raytok.errors import (
    DatasetError,
    EngineError,
    InputError,
    LoadError,
    PoolError,
    RaytokError,
    SettingsError,
)

if TYPE_CHECKING:
    from raytok.pool.client import Pool
    from raytok.settings import Settings
    from raytok.tokenizer import Tokenizer
    from raytok.tokens import TokenIds

__all__ = [
    "DatasetError",
    "EngineError",
    "InputError",
    "LoadError",
    "Pool",
    "PoolError",
    "RaytokError",
    "Settings",
    "SettingsError",
    "TokenIds",
    "Tokenizer",
]

# Imported on first use, so that `Tokenizer` never costs the import of Ray.
_MODULES = {
    "Pool": "raytok.pool.client",
    "Settings": "raytok.settings",
    "TokenIds": "raytok.tokens",
    "Tokenizer": "raytok.tokenizer",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'raytok' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return __all__
