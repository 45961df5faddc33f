from typing import Annotated

from typer import Argument, Option


def merge(
    folders: Annotated[list[str], Argument(help="What raytok encode --format megatron wrote.")],
    prefix: Annotated[str, Argument(help="Writes PREFIX.bin and PREFIX.idx.")],
    overwrite: Annotated[bool, Option("--overwrite", help="Replace those files.")] = False,
) -> None:
    """Join the Megatron parts of some folders into one pair of files."""
    from raytok.datasets.jobs import merge

    documents, tokens = merge.merge(folders, prefix, overwrite)
    print(f"{documents:,} documents, {tokens:,} tokens -> {prefix}.bin, {prefix}.idx")
