"""Turns files, folders, globs and URLs into an ordered list of input files."""

import glob
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import pyarrow as pa
from pyarrow import fs

from raytok.datasets.locations import (
    HUB,
    InputFile,
    Location,
    as_list,
    cause_of,
    file_system,
    hub,
    without_secrets,
)
from raytok.datasets.plan.cards import CARD, default_files
from raytok.datasets.plan.folders import data_files, format_of, is_visible, refuse_mixed_splits
from raytok.datasets.plan.globs import matches
from raytok.errors import DatasetError
from raytok.options import option


def expand(
    inputs: Location | Iterable[Location],
    input_format: str | None,
    output: str = "",
    pinned: Mapping[str, str] | None = None,
) -> list[InputFile]:
    """Lists the inputs in the order given, and a folder's or a glob's files by name.

    Files inside `output` are left out. `pinned` has the commits at which an earlier run read some
    files of the Hub, by their names.
    """
    files: list[InputFile] = []
    commits = None
    for given in as_list(inputs):
        try:
            if given.startswith(HUB):
                commits = commits or hub().Commits(pinned or {})
                files += _files_on_hub(given, input_format, commits)
            else:
                files += _Input(given, without_secrets(given), input_format, output).files()
        except (OSError, pa.ArrowInvalid) as error:
            raise DatasetError(f"{without_secrets(given)}: {cause_of(error, given)}") from None
    if not files:
        raise DatasetError("no input was given")
    _refuse_repeats(files)
    return files


def _files_on_hub(given: str, input_format: str | None, commits: Any) -> list[InputFile]:
    try:
        pinned = commits.pin(given)
        return [
            replace(
                file,
                name=pinned.name_of(file.path),
                modified_ns=None,
                revision=pinned.revision,
                content=hub().content_of(file.path),
            )
            for file in _Input(pinned.url, given, input_format, "").files()
        ]
    except DatasetError:
        raise
    except Exception as error:  # each version of the client has those of its HTTP library
        raise DatasetError(f"{given}: {cause_of(error, '')}") from None


def _refuse_repeats(files: list[InputFile]) -> None:
    seen: set[str] = set()
    for file in files:
        place = file.name if file.is_remote else os.path.realpath(file.path)
        if place in seen:
            raise DatasetError(
                f"{file.name} is given twice, which would repeat its rows; give it once"
            )
        seen.add(place)


class _Input:
    """One file, folder or glob that a job was given, which messages call `shown`."""

    def __init__(self, given: str, shown: str, input_format: str | None, output: str) -> None:
        self._shown, self._format, self._output = shown, input_format, output
        self._root = given if "://" in given else ""
        self._system, self._path = file_system(self._root)
        if not self._root:
            self._path = os.path.abspath(os.path.expanduser(given))

    def files(self) -> list[InputFile]:
        info = self._system.get_file_info(self._path)
        if info.is_file:
            return [self._described(info)]
        if info.type == fs.FileType.Directory:
            found = self._dataset_in(info.path)
        elif glob.has_magic(self._path):
            found = self._matching()
        else:
            raise DatasetError(f"{self._shown}: no such file or folder")
        by_path = {info.path: info for info in found}
        if not by_path:
            raise DatasetError(f"{self._shown}: no input files are there")
        paths = sorted(by_path)
        refuse_mixed_splits(self._shown, paths)
        return [self._described(by_path[path]) for path in paths]

    def _matching(self) -> list[fs.FileInfo]:
        found = []
        for info in matches(self._system, self._path):
            if info.type == fs.FileType.Directory:
                found += data_files(self._visible_in(info.path), self._format)
            elif info.is_file and not self._is_output(info.path):
                found.append(info)
        return found

    def _dataset_in(self, folder: str) -> list[fs.FileInfo]:
        """Returns a folder's data, which is the default config's if a card lists configs."""
        visible = self._visible_in(folder)
        card = self._described(visible[CARD], "text").open().read() if CARD in visible else b""
        chosen = default_files(card, visible, self._shown)
        if chosen is None:
            return data_files(visible, self._format)
        # Files may have been added to a copy of a dataset since its card was written.
        others = sorted(path for path in visible.keys() - chosen if format_of(path))
        if others and not self._root.startswith(HUB):
            raise DatasetError(
                f"{self._shown}: the default config in its {CARD} leaves out {others[0]}; "
                "name the files that you want"
            )
        return data_files({path: visible[path] for path in sorted(chosen)}, self._format)

    def _visible_in(self, folder: str) -> dict[str, fs.FileInfo]:
        """Returns the visible files at any depth, by their paths inside the folder."""
        listing = self._system.get_file_info(fs.FileSelector(folder, recursive=True))
        files = (info for info in listing if info.is_file and not self._is_output(info.path))
        by_path = {info.path.removeprefix(folder).lstrip("/"): info for info in files}
        return {path: info for path, info in by_path.items() if is_visible(path)}

    def _is_output(self, path: str) -> bool:
        return bool(self._output) and path.startswith(self._output + "/")

    def _described(self, info: fs.FileInfo, kind: str | None = None) -> InputFile:
        url = without_secrets(self._root).removesuffix("/")
        name = url.removesuffix(self._path.rstrip("/")) + info.path
        kind = kind or self._format or format_of(info.path)
        if not kind:
            raise DatasetError(
                f"{name}: its extension names no known format; pass {option('input_format', ...)}"
            )
        return InputFile(name, kind, info.size, info.mtime_ns, self._root, info.path)
