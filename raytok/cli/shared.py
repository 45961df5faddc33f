"""The options and the progress bar that several commands have."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated

from typer import Argument, Option

Inputs = Annotated[list[str], Argument(help="Files, folders, globs or s3:// URLs.")]
TokenizerSource = Annotated[
    str, Option("--tokenizer", "-t", help="A hub id, a folder or a tokenizer's file.")
]
Revision = Annotated[str | None, Option(help="The tokenizer's branch, tag or commit on the hub.")]
Address = Annotated[str | None, Option(help="A running Ray cluster, as HOST:PORT or auto.")]
AsJson = Annotated[bool, Option("--json", help="For programs.")]
CpuWorkers = Annotated[int | None, Option(help="Default: as many as fit.")]
GpuWorkers = Annotated[int | None, Option(help="Default: one for each GPU.")]
Column = Annotated[str, Option(help="The column or field that holds the text, or the messages.")]
InputFormat = Annotated[
    str | None, Option(help="parquet, arrow, jsonl, csv, tsv or text. Default: by extension.")
]
TextUnit = Annotated[str, Option(help="What a document is in a text file: file or line.")]
SplitSpecialTokens = Annotated[
    bool, Option("--split-special-tokens", help="Encode the text of special tokens as plain text.")
]
SkipBadRows = Annotated[
    bool, Option("--skip-bad-rows", help="Set rows that cannot be read aside, and go on.")
]


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], None]]:
    """On a terminal's standard error. Anywhere else, nothing."""
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    from rich import progress
    from rich.console import Console

    columns = (
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(
        label, progress.BarColumn(), *columns, console=Console(stderr=True), transient=True
    ) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
