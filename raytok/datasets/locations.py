"""Paths and URLs, and the files that they lead to."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from importlib import import_module
from typing import Any
from urllib.parse import quote

from pyarrow import fs

from raytok.forks import importing

HUB = "hf://"

Location = str | os.PathLike[str]

COMPRESSED = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz)$")

_SECRET = re.compile(r"^(\w+://[^/:@]+:)(?!\d+/)([^@]*)@")
# A `?` begins a URL's options only if one follows, as in `?region=`. Any other is a wildcard.
_URL = re.compile(r"(?P<host>.*?://[^/?]*)(?P<path>.*?)(?P<options>\?[A-Za-z][\w.-]*=.*)?", re.S)
_BARE_PERCENT = re.compile(r"%(?![0-9A-Fa-f]{2})")


@dataclass(frozen=True)
class InputFile:
    name: str
    """This is an absolute path, or a URL without its credentials and options."""
    format: str
    size: int
    modified_ns: int | None
    root: str = field(repr=False)
    """This URL names the file's file system. It is empty for a local file."""
    path: str
    revision: str | None = None
    """A file on the Hub is read at this commit."""
    content: str | None = None
    """A file on the Hub has this hash."""

    @property
    def compression(self) -> str | None:
        """Returns the extension that names the file's compression, if it has one."""
        found = COMPRESSED.search(self.path.lower())
        return found[1] if found else None

    @property
    def is_remote(self) -> bool:
        """Planning must not read a remote file through, because that would download it twice."""
        return bool(self.root)

    @property
    def is_on_hub(self) -> bool:
        return self.root.startswith(HUB)

    def open(self) -> Any:
        """Returns a file that can seek: a `HubFile` on the Hub, and else one of PyArrow's."""
        if self.is_on_hub:
            return hub().open_file(self.path, self.size)
        return file_system(self.root)[0].open_input_file(self.path)

    def has_changed(self) -> bool:
        """Tells whether the file has changed since it was listed."""
        if self.is_on_hub:
            return False
        now = file_system(self.root)[0].get_file_info(self.path)
        # A bucket's listing is more precise than this answer.
        unit_ns = 10**9 if self.is_remote else 1
        times = {time and time // unit_ns for time in (now.mtime_ns, self.modified_ns)}
        return now.size != self.size or len(times) > 1


def as_list(locations: Location | Iterable[Location]) -> list[str]:
    given = [locations] if isinstance(locations, str | os.PathLike) else locations
    return [os.fspath(location) for location in given]


def without_secrets(url: str) -> str:
    """Returns a URL without its credentials and options, and a path as it is."""
    if "://" not in url:
        return url
    host, path, _ = _parts_of(url)
    return re.sub(r"(?<=://).*@", "", host) + path


def cause_of(error: Exception, url: str) -> str:
    """Returns an error's text on one line, without the URL's secret, which PyArrow repeats."""
    cause = str(error)
    for form in (_escaped(url), url) if "://" in url else ():
        cause = cause.replace(form, without_secrets(url))
    return " ".join(cause.split())


def _parts_of(url: str) -> tuple[str, str, str]:
    """Returns the host, the path and the options. A secret is often pasted with a slash in it."""
    url = _SECRET.sub(lambda found: f"{found[1]}{quote(found[2], safe='%')}@", url, count=1)
    found = _URL.fullmatch(url)
    assert found  # it fits anything with a scheme
    return found["host"], found["path"], found["options"] or ""


def _escaped(url: str) -> str:
    """Returns the URL as PyArrow takes it. People write a path in it as they would on a disk."""
    host, path, options = _parts_of(url)
    return host + quote(_BARE_PERCENT.sub("%25", path), safe="/%:") + options


def hub() -> Any:
    """Imports the module `hub`, which is put off because the Hub's client is slow to import."""
    with importing:
        return import_module("raytok.datasets.hub")


@lru_cache(16)
def file_system(url: str) -> tuple[fs.FileSystem, str]:
    """Returns a URL's file system and its path there. An empty URL stands for the disk."""
    if url.startswith(HUB):
        return hub().file_system(), url.removeprefix(HUB).rstrip("/")
    return fs.FileSystem.from_uri(_escaped(url)) if url else (fs.LocalFileSystem(), "")
