"""Decides which files of a folder are data, and refuses what would mix or lose rows."""

import os
import re
from collections.abc import Collection, Sequence
from pathlib import PurePosixPath

from pyarrow import fs

from raytok.datasets.formats import INPUT_FORMATS
from raytok.datasets.locations import COMPRESSED
from raytok.errors import DatasetError
from raytok.options import option

_FORMATS_BY_EXTENSION = {
    extension: name for name, each in INPUT_FORMATS.items() for extension in each.extensions
}
# Hugging Face `datasets` and raytok keep these beside their data.
_BOOKKEEPING = re.compile(
    r"(state|dataset_info|dataset_infos|dataset_dict|_manifest)\.json|cache-.*\.arrow"
)
_TOOLS_FOLDERS = {
    *("_temporary", "_logs", "_spark_metadata", "_impala_insert_staging"),
    *("_delta_log", "_change_data", "_symlink_format_manifest"),
    *("__pycache__", "__MACOSX", "_work"),
}
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|notice|changelog|citation|copying|md5sums|sha\d*sums|makefile)\b.*"
    r"|.*\.(crc|md5|sha\d*|lock|log|py|pyc|ipynb|sh|ya?ml|toml|png|jpe?g|gif|svg)|thumbs\.db",
    re.IGNORECASE,
)
# `datasets` knows a split by one of these words, or else by the name that its shards begin with.
_SPLITS_BY_WORD = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev"], "validation"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
}
_SHARD_OF_A_SPLIT = re.compile(r"(?:^|/)data/(\w+)-\d{5}-of-\d{5}[^/]*$")


def format_of(path: str) -> str | None:
    return _FORMATS_BY_EXTENSION.get(PurePosixPath(COMPRESSED.sub("", path.lower())).suffix)


def is_visible(path: str) -> bool:
    """Tells whether a path inside a folder is neither hidden nor some tool's own."""
    *folders, name = steps = path.split("/")
    is_hidden = any(step.startswith(".") for step in steps)
    return not (is_hidden or _TOOLS_FOLDERS.intersection(folders) or _BOOKKEEPING.fullmatch(name))


def data_files(visible: dict[str, fs.FileInfo], input_format: str | None) -> list[fs.FileInfo]:
    """Chooses among a folder's visible files, which come by their paths inside it."""
    chosen = {
        path: info
        for path, info in visible.items()
        if "/_" not in f"/{path}" and (input_format or format_of(path))
    }
    examples = {format_of(path): info for path, info in chosen.items()}
    if len(examples) > 1 and not input_format:  # a LICENSE.txt must not become a document
        folder = os.path.commonpath([info.path for info in chosen.values()])
        names = ", ".join(info.base_name for info in examples.values())
        raise DatasetError(
            f"{folder} holds files of several formats ({names}); "
            "name the ones that you want with a glob"
        )
    for path, info in visible.items():
        if path not in chosen and info.size and _may_be_data(info.base_name, examples.keys()):
            raise DatasetError(
                f"{info.path} may be data, and would be left out; name the files that you want, "
                f"with {option('input_format', ...)} if their extension is unknown"
            )
    return list(chosen.values())


def _may_be_data(name: str, formats: Collection[str | None]) -> bool:
    if name.startswith("_"):
        return format_of(name) is not None and format_of(name) in formats
    is_prose = name.lower().endswith(".md") and "text" not in formats and bool(formats)
    return not (is_prose or _NOT_DATA.fullmatch(name))


def refuse_mixed_splits(shown: str, paths: Sequence[str]) -> None:
    """Raises if some of the files are named as training data, and others as another split."""
    shared = len(os.path.commonpath(paths))
    names_by_splits: dict[frozenset[str], str] = {}
    for path in paths:
        shard = _SHARD_OF_A_SPLIT.search(path)
        words = [word for word in _words(path[shared:]) if word in _SPLITS_BY_WORD]
        names = words or ([shard[1]] if shard else [])
        if names:
            splits = frozenset(_SPLITS_BY_WORD.get(name, name) for name in names)
            names_by_splits[splits] = names[-1]
    if len(names_by_splits) > 1 and any("train" in splits for splits in names_by_splits):
        raise mixed_splits(shown, set(names_by_splits.values()))


def mixed_splits(shown: str, names: Collection[str], example: str = "") -> DatasetError:
    return DatasetError(
        f"{shown} holds the splits {' and '.join(sorted(names))}, which would be mixed; "
        f"name the files that you want{example and f', as in {example}'}"
    )


def _words(text: str) -> list[str]:
    return re.findall(r"[a-z]+", text.lower())
