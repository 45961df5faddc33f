"""Reads which files make up a dataset from its card: the `configs:` at the top of its README."""

import posixpath
import re
from collections.abc import Collection
from typing import Any

import msgspec

from raytok.datasets.plan.folders import mixed_splits
from raytok.datasets.plan.globs import fits
from raytok.errors import DatasetError
from raytok.forks import importing

CARD = "README.md"

_FRONT_MATTER = re.compile(r"\A\s*---[ \t]*\r?\n(.*?)^---", re.DOTALL | re.MULTILINE)
_CONFIGS = re.compile(r"""^["']?configs["']?\s*:""", re.MULTILINE)


class _Split(msgspec.Struct):
    split: str
    path: str | list[str]


class _Config(msgspec.Struct):
    config_name: str | int | float
    data_files: str | list[str | _Split] = "**"
    data_dir: str = ""
    default: bool = False

    @property
    def is_default(self) -> bool:
        return self.default or self.config_name == "default"

    def splits(self, paths: Collection[str]) -> dict[str, list[str]]:
        """Returns the globs of each split that has some file among `paths`."""
        splits: dict[str, list[str]] = {}
        for entry in _listed(self.data_files):
            split = entry if isinstance(entry, _Split) else _Split("train", entry)
            for written in _listed(split.path):
                pattern = posixpath.normpath(posixpath.join(self.data_dir, written))
                if any(fits(path, pattern) for path in paths):
                    splits.setdefault(split.split, []).append(pattern)
        return splits


class _Card(msgspec.Struct):
    configs: list[_Config | str] | None = None
    """Old cards list only names here, which say nothing of files."""


def default_files(card: bytes, paths: Collection[str], shown: str) -> set[str] | None:
    """Returns the default config's files among `paths`, or None if the card lists none of them.

    A config whose files are absent does not count, because people download only what they want.
    """
    configs = _configs_in(card, shown)
    candidates = [config for config in configs if config.is_default and config.splits(paths)]
    candidates = candidates or [config for config in configs if config.splits(paths)]
    if not candidates:
        return None
    splits = candidates[0].splits(paths)
    patterns = splits.get("train") or next(iter(splits.values()))
    example = " ".join(f"'{posixpath.join(shown, pattern)}'" for pattern in patterns[:3])
    if len(candidates) > 1:
        names = ", ".join(str(config.config_name) for config in candidates[:12])
        raise DatasetError(
            f"{shown} has {len(candidates)} configs ({names}) and no single default; "
            f"name the files that you want, as in {example}"
        )
    if len(splits) > 1:
        raise mixed_splits(shown, splits, example)
    return {path for path in paths if any(fits(path, pattern) for pattern in patterns)}


def _configs_in(card: bytes, shown: str) -> list[_Config]:
    found = _FRONT_MATTER.match(card.decode("utf-8-sig", errors="replace"))
    if not found or not _CONFIGS.search(found[1]):
        return []
    try:
        with importing:  # msgspec imports PyYAML here
            configs = msgspec.yaml.decode(found[1], type=_Card).configs
    except msgspec.DecodeError as error:
        cause = " ".join(str(error).split())
        raise DatasetError(
            f"{shown}: the configs in its {CARD} cannot be read ({cause}); "
            "name the files that you want"
        ) from None
    return [config for config in configs or () if isinstance(config, _Config)]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
