"""Paths and URLs, and the files that they lead to."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from importlib import import_module
from typing import Any
from urllib.parse import quote

import pyarrow as pa
from pyarrow import fs

from raytok.forks import importing

HUB = "hf://"

Location = str | os.PathLike[str]

_SECRET = re.compile(r"^(\w+://[^/:@]+:)(?!\d+/)([^@]*)@")
COMPRESSED = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz)$")


@dataclass(frozen=True)
class InputFile:
    name: str
    """An absolute path, or a URL without its credentials and options."""
    format: str
    size: int
    modified_ns: int | None
    root: str = field(repr=False)
    """The URL that names the file's file system. Empty for a local file."""
    path: str
    is_read_once: bool = False
    """Planning must not read it through, because that would download it twice."""
    revision: str | None = None
    """On the hub, the commit that it is read at, and a hash of its content."""
    content: str | None = None

    @property
    def compression(self) -> str | None:
        """As its name has it."""
        return found[1] if (found := COMPRESSED.search(self.path.lower())) else None

    def open(self) -> pa.NativeFile:
        return file_system(self.root)[0].open_input_file(self.path)

    def has_changed(self) -> bool:
        """Since it was listed. A bucket's listing may be more precise than its answer now."""
        if self.revision:
            return False
        now, unit = file_system(self.root)[0].get_file_info(self.path), 10**9 if self.root else 1
        times = (each and each // unit for each in (now.mtime_ns, self.modified_ns))
        return now.size != self.size or len(set(times)) > 1


def as_list(locations: Location | Iterable[Location]) -> list[str]:
    given = [locations] if isinstance(locations, str | os.PathLike) else locations
    return [os.fspath(location) for location in given]


def without_secrets(url: str) -> str:
    return re.sub(r"(?<=://)[^/]*@|\?.*", "", _escaped(url)) if "://" in url else url


def cause_of(error: Exception, url: str) -> str:
    """On one line, and without the URL's secret, which PyArrow's errors repeat."""
    cause = str(error)
    for form in (_escaped(url), url) if "://" in url else ():
        cause = cause.replace(form, without_secrets(url))
    return " ".join(cause.split())


def _escaped(url: str) -> str:
    """Secrets are pasted as they are, and often have a slash."""
    return _SECRET.sub(lambda found: f"{found[1]}{quote(found[2], safe='%')}@", url, count=1)


def hub() -> Any:
    """The module `hub`, whose client is slow to import."""
    with importing:
        return import_module("raytok.datasets.hub")


@lru_cache(16)
def file_system(url: str) -> tuple[fs.FileSystem, str]:
    if url.startswith(HUB):
        return hub().file_system(), url.removeprefix(HUB).rstrip("/")
    return fs.FileSystem.from_uri(_escaped(url)) if url else (fs.LocalFileSystem(), "")
