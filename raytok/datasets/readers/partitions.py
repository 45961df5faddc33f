"""Keeps the columns of Hive partitions, which are in a file's path and not in its rows."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from urllib.parse import unquote

from raytok.datasets.locations import InputFile
from raytok.datasets.options import JobOptions
from raytok.datasets.readers.columns import MISSING, find_column
from raytok.datasets.readers.reader import Batch

_HIVES_NULL = "__HIVE_DEFAULT_PARTITION__"


def kept_partitions(file: InputFile, options: JobOptions) -> dict[str, str | None]:
    """Returns the text that folders such as `lang=en` give the kept columns."""
    folders = [folder.partition("=") for folder in file.path.split("/")[:-1] if "=" in folder]
    values = {unquote(name): unquote(value) for name, _, value in folders}
    spellings = {name: find_column(name, values) for name in options.keep}
    return {
        name: None if values[spelling] == _HIVES_NULL else values[spelling]
        for name, spelling in spellings.items()
        if spelling is not None
    }


def with_partitions(
    batches: Iterable[Batch], file: InputFile, options: JobOptions
) -> Iterator[Batch]:
    """Fills in the kept values that the rows lack. A row's own value always stays."""
    partitions = kept_partitions(file, options)
    for batch in batches:
        kept = dict(batch.kept)
        for name, value in partitions.items():
            own = kept.get(name, [MISSING] * len(batch.places))
            if isinstance(own, list):
                kept[name] = [value if each is MISSING else each for each in own]
        yield replace(batch, kept=kept)
