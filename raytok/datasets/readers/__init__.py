"""One reader for each input format."""

from pkgutil import resolve_name
from typing import cast

from raytok.datasets.formats import INPUT_FORMATS
from raytok.datasets.locations import InputFile
from raytok.datasets.readers.reader import Reader
from raytok.forks import importing


def reader_of(file: InputFile) -> Reader:
    with importing:
        return cast(Reader, resolve_name(f"{__name__}.{INPUT_FORMATS[file.format].code}"))
