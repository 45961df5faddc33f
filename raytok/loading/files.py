"""Finds a tokenizer's files: in a folder, beside a `tokenizer.json`, or on the hub."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from raytok.errors import LoadError

Source = str | os.PathLike[str]

TOKENIZER_FILE = "tokenizer.json"
CONFIG_FILE = "tokenizer_config.json"
_SOURCE = "pretrained_model_name_or_path"
_FILE_SUFFIXES = (".json", ".tiktoken", ".model")


@dataclass(frozen=True)
class Files:
    """One tokenizer's files, fetched only when they are read."""

    name: str
    locate: Callable[[str], Path | None]
    list_folder: Callable[[str], list[str]]
    contents: dict[str, str] = field(default_factory=dict)
    """Files that are on no disk."""
    origin: dict[str, Any] = field(default_factory=dict)
    """The arguments with which transformers finds the same files."""

    def text(self, filename: str) -> str | None:
        if filename in self.contents:
            return self.contents[filename]
        path = self.locate(filename)
        try:
            return None if path is None else path.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise LoadError(f"{self.name}: cannot read {filename} as text: {error}") from None

    def mapping(self, filename: str) -> dict[str, Any]:
        """A JSON object from an optional file."""
        text = self.text(filename)
        try:
            content = {} if text is None else json.loads(text)
        except ValueError as error:
            raise LoadError(f"{self.name}: {filename} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise LoadError(f"{self.name}: {filename} does not hold a JSON object")
        return content


def find(
    source: Source,
    revision: str | None = None,
    cache_dir: Source | None = None,
    token: str | bool | None = None,
    local_files_only: bool = False,
) -> Files:
    if not isinstance(source, str | os.PathLike) or source == "":
        raise LoadError(f"expected a hub id, a folder or a file, got {source!r:.60}")
    name = os.fspath(source)
    path = Path(name).expanduser()
    if os.path.isdir(path):
        return _local_files(name, path / TOKENIZER_FILE)
    if os.path.exists(path):
        return _local_files(name, path)
    names_a_path = name.startswith((".", "/", "~")) or name.endswith(_FILE_SUFFIXES)
    if names_a_path or name.count("/") > 1 or not isinstance(source, str):
        raise LoadError(f"{name}: no such file or folder")
    options = {"revision": revision, "cache_dir": cache_dir, "token": token}
    options |= {"local_files_only": True} if local_files_only else {}
    from raytok.loading.hub import Repository  # its client is slow to import

    hub = Repository(name, options, TOKENIZER_FILE, CONFIG_FILE)
    return Files(name, cache(hub.download), hub.list_folder, origin={_SOURCE: name, **options})


def in_memory(name: str, tokenizer_json: str) -> Files:
    return Files(name, lambda _: None, lambda _: [], {TOKENIZER_FILE: tokenizer_json})


def _local_files(name: str, tokenizer_file: Path) -> Files:
    folder = tokenizer_file.parent

    def locate(filename: str) -> Path | None:
        path = tokenizer_file if filename == TOKENIZER_FILE else folder / filename
        return path if os.path.lexists(path) else None

    def list_folder(inner: str) -> list[str]:
        return [path.name for path in (folder / inner).glob("*")]

    return Files(name, locate, list_folder, origin={_SOURCE: folder})
