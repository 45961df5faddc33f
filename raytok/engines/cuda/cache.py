"""Keeps compiled tables and kernels on disk. The cache can only ever save time."""

import contextlib
import logging
import os
import uuid
from collections.abc import Callable
from functools import cache
from pathlib import Path

import xxhash

logger = logging.getLogger("raytok")

_DIGEST_BYTES = 16


def cached(folder: Path, kind: str, key: str, build: Callable[[], bytes]) -> bytes:
    """What `build` returns, from the cache if it is there and undamaged."""
    path = folder / f"{kind}-{xxhash.xxh3_128_hexdigest(_code_digest() + key.encode())}"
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


@cache
def _code_digest() -> bytes:
    """Changes with the code that compiles tables, so no version number can be forgotten."""
    cuda = Path(__file__).parent
    sources = [*sorted((cuda.parents[1] / "spec").glob("*.py"))]
    sources += [cuda / name for name in ("hashing.py", "layout.py", "tables.py")]
    return xxhash.xxh3_128_digest(b"".join(source.read_bytes() for source in sources))
