"""Finds a tokenizer's files: in a folder, beside a `tokenizer.json`, or on the hub."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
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
    hub_options = {"revision": revision, "cache_dir": cache_dir, "token": token}
    hub_options |= {"local_files_only": True} if local_files_only else {}
    download = cache(partial(_download, name, hub_options))
    return Files(
        name, download, partial(_list, name, hub_options), origin={_SOURCE: name, **hub_options}
    )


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


def _list(repository: str, options: dict[str, Any], folder: str) -> list[str]:
    import huggingface_hub as hub

    try:
        if not options.get("local_files_only"):
            entries = hub.list_repo_tree(
                repository, folder or None, revision=options["revision"], token=options["token"]
            )
            return [Path(entry.path).name for entry in entries]
    except Exception as error:  # no such folder, or offline: then the cache has all there is
        if _is_outage(error):
            raise LoadError(
                f"{repository}: the hub did not list its files: {_why(error)}"
            ) from None
    for filename in (TOKENIZER_FILE, CONFIG_FILE):
        if isinstance(path := _in_cache(repository, options, filename), str):
            return [found.name for found in (Path(path).parent / folder).glob("*")]
    return []


def _download(repository: str, options: dict[str, Any], filename: str) -> Path | None:
    import huggingface_hub as hub  # slow to import, and local files do not need it

    try:
        return Path(hub.hf_hub_download(repository, filename, **options))
    except hub.errors.RemoteEntryNotFoundError:
        return None
    except Exception as error:
        if isinstance(error, hub.errors.LocalEntryNotFoundError):
            if _in_cache(repository, options, filename):  # it knows that there is none
                return None
            if filename != TOKENIZER_FILE and not _is_outage(error.__cause__):  # offline
                return None
        if _is_outage(cause := error.__cause__ or error):
            raise LoadError(
                f"{repository}: the hub did not give {filename}: {_why(cause)}"
            ) from None
        raise LoadError(
            f"{repository}: no such file or folder, and the hub did not give {filename}: "
            + " ".join(str(error).split())
        ) from error


def _is_outage(error: BaseException | None) -> bool:
    """The hub answered, but not with whether the file exists."""
    status = getattr(getattr(error, "response", None), "status_code", 0)
    return status in (408, 429) or status >= 500


def _why(outage: Any) -> str:
    return (
        f"it answered {outage.response.status_code}; try again, or set HF_HUB_OFFLINE=1 to use "
        "only what has been downloaded"
    )


def _in_cache(repository: str, options: dict[str, Any], filename: str) -> object:
    """Its path, a marker if the hub is known to have no such file, or else None."""
    import huggingface_hub as hub

    return hub.try_to_load_from_cache(
        repository, filename, options["cache_dir"], options["revision"]
    )
