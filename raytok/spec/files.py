"""Finds a tokenizer's files: in a folder, beside a `tokenizer.json`, or on the hub."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raytok.errors import LoadError

Source = str | os.PathLike[str]

TOKENIZER_FILE = "tokenizer.json"


@dataclass(frozen=True)
class Files:
    """One tokenizer's files, fetched only when they are read."""

    name: str
    locate: Callable[[str], Path | None]

    def text(self, filename: str) -> str | None:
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


def find(source: Source, **hub_options: Any) -> Files:
    """`hub_options` are those of `huggingface_hub.hf_hub_download`."""
    if not isinstance(source, str | os.PathLike) or source == "":
        raise LoadError(f"expected a hub id, a folder or a tokenizer.json, got {source!r:.60}")
    name = os.fspath(source)
    path = Path(name).expanduser()
    if os.path.isdir(path):
        return Files(name, lambda filename: _if_present(path / filename))
    if os.path.exists(path):
        return Files(
            name, lambda file: path if file == TOKENIZER_FILE else _if_present(path.parent / file)
        )
    names_a_path = name.startswith((".", "/", "~")) or name.endswith(".json") or name.count("/") > 1
    if names_a_path or not isinstance(source, str):
        raise LoadError(f"{name}: no such file or folder")
    return Files(name, lambda filename: _download(name, filename, hub_options))


def _if_present(path: Path) -> Path | None:
    return path if os.path.lexists(path) else None


def _download(repository: str, filename: str, options: dict[str, Any]) -> Path | None:
    import huggingface_hub as hub  # slow to import, and local files do not need it

    try:
        return Path(hub.hf_hub_download(repository, filename, **options))
    except hub.errors.RemoteEntryNotFoundError:
        return None
    except Exception as error:
        if isinstance(error, hub.errors.LocalEntryNotFoundError) and filename != TOKENIZER_FILE:
            return None  # offline, and only `tokenizer.json` is cached
        cause = " ".join(str(error).split())
        raise LoadError(
            f"{repository}: no such file or folder, and the hub did not give {filename}: {cause}"
        ) from error
