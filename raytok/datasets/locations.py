"""Paths and URLs, and the files that they lead to."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

import pyarrow as pa
from pyarrow import fs

Location = str | os.PathLike[str]

COMPRESSED = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz)$")


@dataclass(frozen=True)
class InputFile:
    name: str
    """An absolute path, or a URL without its credentials and options."""
    format: str
    size: int
    modified_ns: int | None
    root: str
    """The URL that names the file's file system. Empty for a local file."""
    path: str
    is_read_once: bool = False
    """Planning must not read it through, because that would download it twice."""

    @property
    def compression(self) -> str | None:
        """As its name has it."""
        return found[1] if (found := COMPRESSED.search(self.path.lower())) else None

    def open(self) -> pa.NativeFile:
        return file_system(self.root)[0].open_input_file(self.path)


def as_list(locations: Location | Iterable[Location]) -> list[str]:
    given = [locations] if isinstance(locations, str | os.PathLike) else locations
    return [os.fspath(location) for location in given]


def without_secrets(url: str) -> str:
    return re.sub(r"(?<=://)[^/]*@|\?.*", "", url) if "://" in url else url


@lru_cache(16)
def file_system(url: str) -> tuple[fs.FileSystem, str]:
    return fs.FileSystem.from_uri(url) if url else (fs.LocalFileSystem(), "")
