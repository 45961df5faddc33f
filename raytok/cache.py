"""Keeps compiled tables and kernels on disk. The cache can only ever save time.

An entry is a checksum of its key and its content, then the content. So one that is damaged, or
that was made for something else, is noticed and rebuilt. Entries are mapped, not read, so the
processes on a node share one copy.
"""

import contextlib
import json
import logging
import mmap
import os
import uuid
from collections.abc import Callable
from functools import cache
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray
from platformdirs import user_cache_path

from raytok.settings import Settings

logger = logging.getLogger("raytok")

Tables = dict[str, NDArray[Any]]

_ALIGNMENT = 64  # a cache line
_COMPILING_CODE = ("loading", "compiler", "engines", "engines/cuda", "engines/native")


def cached(settings: Settings, kind: str, key: str, build: Callable[[], bytes]) -> bytes:
    """What `build` returns, from the cache if it is there and undamaged."""
    return bytes(_entry(settings, kind, key, build))


def cached_json(settings: Settings, kind: str, key: str, build: Callable[[], Any]) -> Any:
    content = cached(settings, kind, key + _code_digest(), lambda: json.dumps(build()).encode())
    return json.loads(content)


def cached_tables(settings: Settings, kind: str, key: str, build: Callable[[], Tables]) -> Tables:
    """The arrays are read-only."""
    return _unpack(_entry(settings, kind, key + _code_digest(), lambda: _pack(build())))


def within(tables: Tables, name: str) -> Tables:
    """The tables that `under` has put under this name."""
    own = {key: table for key, table in tables.items() if key.startswith(f"{name}.")}
    return {key[len(name) + 1 :]: table for key, table in own.items()}


def under(name: object, tables: Tables) -> Tables:
    return {f"{name}.{key}": table for key, table in tables.items()}


def _entry(settings: Settings, kind: str, key: str, build: Callable[[], bytes]) -> memoryview:
    folder = Path(settings.compile_cache_dir or user_cache_path("raytok")).expanduser()
    path = folder / f"{kind}-{xxhash.xxh3_128_hexdigest(key.encode())}"
    with contextlib.suppress(OSError, ValueError):  # it is missing, or empty
        entry = _map(path)
        if entry[:_ALIGNMENT] == _checksum(path, entry[_ALIGNMENT:]):
            return entry[_ALIGNMENT:]
        logger.warning(f"{path} is damaged and will be rebuilt")

    content = build()
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(_checksum(path, content) + content)
        draft.chmod(draft.stat().st_mode & 0o444)  # a change in place would reach those who map it
        entry = _map(draft)
        os.replace(draft, path)
    except OSError as error:
        _warn_once(f"cannot write to {folder}, so each start compiles again: {error.strerror}")
        with contextlib.suppress(OSError):
            draft.unlink()
        return memoryview(content)
    return entry[_ALIGNMENT:]


def _map(path: Path) -> memoryview:
    with path.open("rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def _checksum(path: Path, content: bytes | memoryview) -> bytes:
    digest = xxhash.xxh3_128(path.name.encode())
    digest.update(content)
    return _padded(digest.digest())


@cache
def _warn_once(message: str) -> None:
    logger.warning(message)


def _pack(tables: Tables) -> bytes:
    """The size of a directory, the directory, and the arrays."""
    shapes = {name: (table.dtype.str, table.shape) for name, table in tables.items()}
    directory = json.dumps(shapes).encode()
    head = len(directory).to_bytes(8, "little") + directory
    return b"".join(map(_padded, [head, *(table.tobytes() for table in tables.values())]))


def _unpack(content: memoryview) -> Tables:
    at = 8 + int.from_bytes(content[:8], "little")
    tables: Tables = {}
    for name, (dtype, shape) in json.loads(bytes(content[8:at])).items():
        at += -at % _ALIGNMENT
        tables[name] = np.ndarray(shape, dtype, content, at)
        at += tables[name].nbytes
    return tables


def _padded(content: bytes) -> bytes:
    return content + bytes(-len(content) % _ALIGNMENT)


@cache
def _code_digest() -> str:
    """Changes with the code that compiles tables, so no version number can be forgotten."""
    package = Path(__file__).parent
    files = sorted(path for part in _COMPILING_CODE for path in package.glob(f"{part}/*.py"))
    extension = find_spec("raytok.engines.native._native")
    if extension and extension.origin and extension.origin.endswith(tuple(EXTENSION_SUFFIXES)):
        files.append(Path(extension.origin))
    return xxhash.xxh3_128_hexdigest(b"".join(file.read_bytes() for file in files))
