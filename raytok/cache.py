"""Keeps compiled tables and kernels on disk. The cache can only ever save time."""

import contextlib
import io
import logging
import os
import uuid
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from raytok.settings import Settings

logger = logging.getLogger("raytok")

Tables = dict[str, NDArray[Any]]

_DIGEST_BYTES = 16


def cached(settings: Settings, kind: str, key: str, build: Callable[[], bytes]) -> bytes:
    """What `build` returns, from the cache if it is there and undamaged."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    folder = Path(settings.compile_cache_dir or user_cache / "raytok").expanduser()
    path = folder / f"{kind}-{xxhash.xxh3_128_hexdigest(key.encode())}"
    with contextlib.suppress(OSError), path.open("rb", buffering=0) as file:
        digest, content = file.read(_DIGEST_BYTES), file.read()
        if digest == xxhash.xxh3_128_digest(content):
            return content
        logger.warning(f"{path} is damaged and will be rebuilt")

    content = build()
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(xxhash.xxh3_128_digest(content) + content)
        os.replace(draft, path)
    except OSError as error:
        logger.warning(f"cannot keep {kind} in {folder}, so each start compiles them: {error}")
        with contextlib.suppress(OSError):
            draft.unlink()
    return content


def cached_tables(settings: Settings, kind: str, key: str, build: Callable[[], Tables]) -> Tables:
    def build_archive() -> bytes:
        archive = io.BytesIO()
        np.savez(archive, allow_pickle=False, **build())
        return archive.getvalue()

    return dict(np.load(io.BytesIO(cached(settings, kind, key + _code_digest(), build_archive))))


@cache
def _code_digest() -> str:
    """Changes with the code that compiles tables, so no version number can be forgotten."""
    package = Path(__file__).parent
    sources = sorted(
        path
        for part in ("spec", "compiler", "engines/cuda")
        for path in package.glob(f"{part}/*.py")
    )
    return xxhash.xxh3_128_hexdigest(b"".join(source.read_bytes() for source in sources))
