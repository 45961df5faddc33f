"""Datasets on the Hugging Face Hub, each read at one commit."""

import logging
import re
import time
from collections.abc import Callable, Mapping
from functools import cache, partialmethod
from http import HTTPStatus
from typing import Any, NamedTuple, TypeVar
from urllib.parse import unquote

import pyarrow as pa
from huggingface_hub import HfApi, HfFileSystem
from huggingface_hub.errors import HfHubHTTPError
from pyarrow import fs

from raytok.errors import DatasetError

logger = logging.getLogger("raytok")

WAITS_S = (1, 2, 4, 8, 16, 32, 64, 128, 256)
"""Unless the hub says how long. It counts requests in windows of five minutes."""

_URL = re.compile(r"(hf://datasets/([\w.-]+/[\w.-]+)(?:@(refs/\w+/\w+|[^/]+))?)(/.*)?")

Result = TypeVar("Result")


class Pinned(NamedTuple):
    repository: str
    """Its URL as the caller wrote it, with any branch."""
    revision: str
    url: str
    """The whole one, at that commit."""

    def name_of(self, path: str) -> str:
        return self.repository + path.partition(f"@{self.revision}")[2]


def pin(url: str, revisions: dict[str, str]) -> Pinned:
    """`revisions` has the commits that this job has used so far, by repository. It is added to."""
    if not (found := _URL.fullmatch(url)):
        raise DatasetError(f"{url}: expected hf://datasets/OWNER/NAME/PATH")
    repository, name, branch, path = found.groups("")
    head = _patiently(
        HfApi().dataset_info, name, revision=unquote(branch) or None, expand=["sha"]
    ).sha
    if (revision := revisions.setdefault(repository, str(head))) != head:
        logger.warning(f"{repository} has changed; this job stays at its commit {revision}")
    return Pinned(repository, revision, f"hf://datasets/{name}@{revision}{path}")


def revisions_in(files: Mapping[str, str]) -> dict[str, str]:
    """By repository, given some files' revisions by their names."""
    return {found[1]: files[name] for name in files if (found := _URL.fullmatch(name))}


def content_of(path: str) -> str:
    """Git's hash of a file that has been listed."""
    return str(_patiently(file_system().handler.fs.info, path)["blob_id"])


@cache
def file_system() -> fs.PyFileSystem:
    return fs.PyFileSystem(_Handler(HfFileSystem()))


class _Handler(fs.FSSpecHandler):  # type: ignore[misc]
    """The client waits out a rate limit when it downloads, but not in every question."""

    def _ask(self, name: str, argument: Any) -> Any:
        return _patiently(getattr(super(), name), argument)

    get_file_info = partialmethod(_ask, "get_file_info")
    get_file_info_selector = partialmethod(_ask, "get_file_info_selector")

    def open_input_file(self, path: str) -> Any:
        return pa.PythonFile(_patiently(self.fs.open, path, "rb"), "r")


def _patiently(call: Callable[..., Result], *arguments: Any, **options: Any) -> Result:
    for wait_s in WAITS_S:
        try:
            return call(*arguments, **options)
        except HfHubHTTPError as error:
            if error.response.status_code != HTTPStatus.TOO_MANY_REQUESTS:
                raise
            asked = error.response.headers.get("Retry-After", "")
            wait_s = min(int(asked), 2 * WAITS_S[-1]) if asked.isdigit() else wait_s
            logger.warning(f"the hub limits our requests; trying again in {wait_s} s")
            time.sleep(wait_s)
    return call(*arguments, **options)
