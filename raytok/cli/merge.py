from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def merge(
    folder: Annotated[Path, Argument(help="What raytok encode --format megatron wrote.")],
    prefix: Annotated[Path, Argument(help="Writes PREFIX.bin and PREFIX.idx.")],
    overwrite: Annotated[bool, Option("--overwrite", help="Replace those files.")] = False,
) -> None:
    """Join a folder's Megatron parts into one pair of files."""
    from raytok.datasets.output import merge

    documents, tokens = merge.merge(folder, prefix, overwrite)
    print(f"{documents:,} documents, {tokens:,} tokens -> {prefix}.bin, {prefix}.idx")
