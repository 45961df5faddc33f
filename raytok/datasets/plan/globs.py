"""Matches globs in any file system as they are matched on a disk."""

import glob
from collections.abc import Sequence
from fnmatch import fnmatchcase
from itertools import takewhile

from pyarrow import fs


def matches(system: fs.FileSystem, pattern: str) -> list[fs.FileInfo]:
    """Returns the files and folders that fit a pattern."""
    if isinstance(system, fs.LocalFileSystem):
        return list(system.get_file_info(glob.glob(pattern, recursive=True)))
    steps = pattern.split("/")
    fixed = list(takewhile(lambda step: not glob.has_magic(step), steps))
    goes_deeper = len(steps) > len(fixed) + 1 or "**" in steps
    selector = fs.FileSelector("/".join(fixed), allow_not_found=True, recursive=goes_deeper)
    return [info for info in system.get_file_info(selector) if fits(info.path, pattern)]


def fits(path: str, pattern: str) -> bool:
    """Tells whether a path fits a pattern. No wildcard matches a hidden name."""
    return _fit(path.split("/"), pattern.split("/"))


def _fit(names: Sequence[str], steps: Sequence[str]) -> bool:
    if not steps:
        return not names
    is_any_depth = steps[0] == "**"
    if is_any_depth and _fit(names, steps[1:]):
        return True
    if not names or (names[0].startswith(".") and not steps[0].startswith(".")):
        return False
    return fnmatchcase(names[0], steps[0]) and _fit(names[1:], steps if is_any_depth else steps[1:])
