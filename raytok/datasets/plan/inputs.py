"""Turns files, folders, globs and URLs into an ordered list of input files."""

import glob
import os
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import PurePosixPath

import pyarrow as pa
from pyarrow import fs

from raytok.datasets.formats import INPUT_FORMATS
from raytok.datasets.locations import (
    COMPRESSED,
    HUB,
    InputFile,
    Location,
    as_list,
    cause_of,
    file_system,
    hub,
    without_secrets,
)
from raytok.errors import DatasetError
from raytok.options import option

_FORMATS_BY_EXTENSION = {
    extension: name for name, each in INPUT_FORMATS.items() for extension in each.extensions
}
# What Hugging Face `datasets` and raytok keep beside their data.
_BOOKKEEPING = re.compile(
    r"(state|dataset_info|dataset_infos|dataset_dict|_manifest)\.json|cache-.*\.arrow"
)
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|notice|changelog|citation|copying|md5sums|sha\d*sums|makefile)\b.*"
    r"|.*\.(crc|md5|sha\d*|lock|log|py|pyc|ipynb|sh|ya?ml|toml|png|jpe?g|gif|svg)|thumbs\.db",
    re.IGNORECASE,
)
_SPLIT = re.compile(r"(?<![a-z])(train|test|validation|valid|val|dev|eval)(?![a-z])")
_WILDCARDS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}


def expand(
    inputs: Location | Iterable[Location],
    input_format: str | None,
    output: str = "",
    pinned: Mapping[str, str] | None = None,
) -> list[InputFile]:
    """In the order given; a folder's or a glob's files by name. Leaves out `output`'s files.
    `pinned` has the revisions at which an earlier run read some files of the hub."""
    files, revisions = [], hub().revisions_in(pinned) if pinned else {}
    for given in as_list(inputs):
        try:
            if given.startswith(HUB):
                files += _expand_on_hub(given, input_format, revisions)
            else:
                files += _expand_one(given, input_format, output)
        except (OSError, pa.ArrowInvalid) as error:
            raise DatasetError(f"{without_secrets(given)}: {cause_of(error, given)}") from None
    if not files:
        raise DatasetError("no input was given")
    seen: set[str] = set()
    for file in files:
        if (place := file.name if file.root else os.path.realpath(file.path)) in seen:
            raise DatasetError(
                f"{file.name} is given twice, which would repeat its rows; give it once"
            )
        seen.add(place)
    return files


def _expand_on_hub(
    given: str, input_format: str | None, revisions: dict[str, str]
) -> list[InputFile]:
    try:
        pinned = hub().pin(given, revisions)
        return [
            replace(
                file, name=pinned.name_of(file.path), modified_ns=None, revision=pinned.revision,
                content=hub().content_of(file.path),
            )
            for file in _expand_one(pinned.url, input_format, "")
        ]  # fmt: skip
    except DatasetError:
        raise
    except Exception as error:  # each version of the client has those of its HTTP library
        raise DatasetError(f"{given}: {cause_of(error, '')}") from None


def _expand_one(given: str, input_format: str | None, output: str) -> list[InputFile]:
    root, shown = (given, without_secrets(given)) if "://" in given else ("", given)
    system, path = file_system(root)
    if not root:
        path = os.path.abspath(os.path.expanduser(given))

    def describe(info: fs.FileInfo) -> InputFile:
        name = (
            shown.removesuffix("/").removesuffix(path.rstrip("/")) + info.path
            if root
            else info.path
        )
        if not (kind := input_format or _format_of(info.path)):
            raise DatasetError(
                f"{name}: its extension names no known format; pass {option('input_format', ...)}"
            )
        return InputFile(name, kind, info.size, info.mtime_ns, root, info.path, bool(root))

    info = system.get_file_info(path)
    if info.is_file:
        return [describe(info)]
    is_folder = info.type == fs.FileType.Directory
    if not is_folder and not glob.has_magic(path):
        raise DatasetError(f"{shown}: no such file or folder")
    matches = [info] if is_folder else _match(system, path)
    found = [match for match in matches if match.is_file]
    for folder in (match.path for match in matches if match.type == fs.FileType.Directory):
        found += _data_files(system, folder, input_format, output)
    distinct = {info.path: info for info in found if not _is_inside(info.path, output)}
    if not distinct:
        raise DatasetError(f"{shown}: no input files are there")
    _refuse_splits(shown, sorted(distinct))
    return [describe(distinct[path]) for path in sorted(distinct)]


def _refuse_splits(shown: str, paths: list[str]) -> None:
    shared = len(os.path.commonpath(paths))
    splits = {found[1] for path in paths if (found := _SPLIT.search(path[shared:].lower()))}
    if "train" in splits and len(splits) > 1:
        raise DatasetError(
            f"{shown} holds the splits {' and '.join(sorted(splits))}, which would be mixed; "
            "name the files that you want"
        )


def _data_files(
    system: fs.FileSystem, folder: str, input_format: str | None, output: str
) -> list[fs.FileInfo]:
    visible = [
        info
        for info in system.get_file_info(fs.FileSelector(folder, recursive=True))
        if info.is_file
        and not re.search(r"/\.|/_[^/]*/", info.path[len(folder.rstrip("/")) :])
        and not _BOOKKEEPING.fullmatch(info.base_name)
        and not _is_inside(info.path, output)
    ]
    named = [info for info in visible if not info.base_name.startswith("_")]
    listed = [info for info in named if input_format or _format_of(info.path)]
    examples = {_format_of(info.path): info.base_name for info in listed}
    if len(examples) > 1 and not input_format:  # a LICENSE.txt must not become a document
        raise DatasetError(
            f"{folder} holds files of several formats ({', '.join(examples.values())}); "
            "name the ones that you want with a glob"
        )
    paths = {info.path for info in listed}
    left_out = (info for info in visible if info.path not in paths and info.size)
    for info in left_out:
        if _may_be_data(info.base_name, examples.keys()):
            raise DatasetError(
                f"{info.path} may be data, and would be left out; name the files that you want, "
                f"with {option('input_format', ...)} if their extension is unknown"
            )
    return listed


def _may_be_data(name: str, formats: Collection[str | None]) -> bool:
    if name.startswith("_"):
        return _format_of(name) is not None and _format_of(name) in formats
    is_prose = name.lower().endswith(".md") and "text" not in formats and bool(formats)
    return not (is_prose or _NOT_DATA.fullmatch(name))


def _match(system: fs.FileSystem, pattern: str) -> list[fs.FileInfo]:
    if isinstance(system, fs.LocalFileSystem):
        return list(system.get_file_info(glob.glob(pattern, recursive=True)))
    folder = re.split(r"/[^/]*[*?]", pattern, maxsplit=1)[0]
    pieces = re.split(r"(\*\*/|\*\*|\*|\?)", pattern)
    regex = re.compile("".join(_WILDCARDS.get(piece, re.escape(piece)) for piece in pieces))
    listing = system.get_file_info(fs.FileSelector(folder, allow_not_found=True, recursive=True))
    return [info for info in listing if regex.fullmatch(info.path)]


def _is_inside(path: str, folder: str) -> bool:
    return bool(folder) and path.startswith(folder + "/")


def _format_of(path: str) -> str | None:
    return _FORMATS_BY_EXTENSION.get(PurePosixPath(COMPRESSED.sub("", path.lower())).suffix)
