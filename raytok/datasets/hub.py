"""Finds datasets on the Hugging Face Hub, and holds each to one commit."""

import logging
import re
from collections.abc import Mapping
from functools import cache, partialmethod
from typing import Any, NamedTuple
from urllib.parse import unquote

from huggingface_hub import HfApi, HfFileSystem, hf_hub_url
from pyarrow import fs

from raytok.datasets.hub_files import HubFile, patiently
from raytok.errors import DatasetError

logger = logging.getLogger("raytok")

_URL = re.compile(r"(hf://datasets/([\w.-]+/[\w.-]+)(?:@(refs/\w+/\w+|[^/]+))?)(/.*)?")


class Pinned(NamedTuple):
    repository: str
    """This is the dataset's URL as the caller wrote it, with any branch."""
    revision: str
    url: str
    """This is the whole URL, at that commit."""

    def name_of(self, path: str) -> str:
        return self.repository + path.partition(f"@{self.revision}")[2]


class Commits:
    """Gives a job one commit for each dataset. `pinned` has an earlier run's, by file name."""

    def __init__(self, pinned: Mapping[str, str]) -> None:
        self._earlier = {_parts_of(name)[0]: revision for name, revision in pinned.items()}
        self._chosen: dict[str, str] = {}

    def pin(self, url: str) -> Pinned:
        repository, name, branch, path = _parts_of(url)
        if repository not in self._chosen:
            ask = HfApi().dataset_info
            head = str(patiently(ask, name, revision=unquote(branch) or None, expand=["sha"]).sha)
            self._chosen[repository] = commit = self._earlier.get(repository, head)
            if commit != head:
                logger.warning(f"{repository} has changed; this job stays at its commit {commit}")
        commit = self._chosen[repository]
        return Pinned(repository, commit, f"hf://datasets/{name}@{commit}{path}")


def content_of(path: str) -> str:
    """Returns Git's hash of a file that has been listed, which takes no request."""
    return str(patiently(file_system().handler.fs.info, path)["blob_id"])


def open_file(path: str, size: int) -> HubFile:
    """Opens a file that has been listed, which takes no request."""
    _, name, commit, inside = _parts_of(f"hf://{path}")
    return HubFile(hf_hub_url(name, inside[1:], repo_type="dataset", revision=commit), size)


@cache
def file_system() -> fs.PyFileSystem:
    """Returns the Hub as a file system, for listing."""
    return fs.PyFileSystem(_Handler(HfFileSystem()))


def _parts_of(url: str) -> tuple[str, ...]:
    """Returns the dataset's URL, its name, the revision and the path inside it."""
    found = _URL.fullmatch(url)
    if not found:
        raise DatasetError(f"{url}: expected hf://datasets/OWNER/NAME/PATH")
    return found.groups("")


class _Handler(fs.FSSpecHandler):  # type: ignore[misc]
    """Repeats the questions that the Hub's client gives up on when the Hub is busy."""

    def _ask(self, name: str, argument: Any) -> Any:
        return patiently(getattr(super(), name), argument)

    get_file_info = partialmethod(_ask, "get_file_info")
    get_file_info_selector = partialmethod(_ask, "get_file_info_selector")
