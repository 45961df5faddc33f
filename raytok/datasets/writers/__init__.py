"""One file for each kind of output."""

from pathlib import Path
from pkgutil import resolve_name
from typing import cast

from raytok.datasets.formats import OUTPUT_FORMATS
from raytok.datasets.writers.writer import Format
from raytok.forks import importing


def format_called(name: str) -> Format:
    with importing:
        return cast(Format, resolve_name(f"{__name__}.{OUTPUT_FORMATS[name].code}"))


def paths_of(stem: Path, format: str) -> list[Path]:
    """A part's files, in the order in which they should appear."""
    return list(map(stem.with_suffix, OUTPUT_FORMATS[format].extensions))
