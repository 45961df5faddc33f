"""The options and the progress bar that several commands have."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from functools import partial
from typing import Annotated, Any

from typer import Argument, Option

from raytok.datasets.options import JobOptions

Inputs = Annotated[list[str], Argument(help="Files, folders, globs or s3:// URLs.")]
TokenizerSource = Annotated[
    str, Option("--tokenizer", "-t", help="A hub id, a folder or a tokenizer's file.")
]
Revision = Annotated[str | None, Option(help="The tokenizer's branch, tag or commit on the hub.")]
Address = Annotated[str | None, Option(help="A running Ray cluster, as HOST:PORT or auto.")]
AsJson = Annotated[bool, Option("--json", help="For programs.")]
CpuWorkers = Annotated[int | None, Option(help="Default: as many as fit.")]
GpuWorkers = Annotated[int | None, Option(help="Default: one for each GPU.")]
Output = Annotated[str, Option("--output", "-o", help="The folder for the parts, or an s3:// URL.")]
OutputFormat = Annotated[str, Option(help="parquet, arrow, megatron or nanotron.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Discard an earlier job's parts.")]

_reading = partial(Option, rich_help_panel="Reading")
Column = Annotated[
    str, _reading(help="The column that holds the text or the messages, as meta.text.")
]
InputFormat = Annotated[
    str | None, _reading(help="parquet, arrow, jsonl, csv, tsv or text. Default: by extension.")
]
TextUnit = Annotated[str, _reading(help="What a document is in a text file: file or line.")]
TextTemplate = Annotated[
    str | None, _reading(help="Make the text of several columns, as '{{ title }}\\n{{ body }}'.")
]
SkipBadRows = Annotated[
    bool, _reading("--skip-bad-rows", help="Set rows that cannot be read aside, and go on.")
]
Delimiter = Annotated[str | None, _reading(help="Between cells. Default: as the header has it.")]
Quoting = Annotated[
    str | None, _reading(help='none if every " is text, or minimal if cells are quoted.')
]
SkipRows = Annotated[int, _reading(help="Pass over so many lines at the start of each file.")]
NoHeader = Annotated[bool, _reading("--no-header", help="The columns are called 1, 2 and so on.")]
Encoding = Annotated[str | None, _reading(help="As cp1252. Default: UTF-8, UTF-16 or UTF-32.")]

_tokens = partial(Option, rich_help_panel="Tokens")
AppendEod = Annotated[str | None, _tokens(help="A token to end each document with.")]
SplitSpecialTokens = Annotated[
    bool, _tokens("--split-special-tokens", help="Encode the text of special tokens as plain text.")
]
AddSpecialTokens = Annotated[bool, _tokens(help="Add the tokenizer's BOS and EOS.")]
AddBos = Annotated[bool | None, _tokens(help="Overrule the tokenizer or the template about BOS.")]
AddEos = Annotated[bool | None, _tokens(help="Overrule the tokenizer or the template about EOS.")]
MaxLength = Annotated[int | None, _tokens(help="Keep at most so many ids a document.")]

_chats = partial(Option, rich_help_panel="Chats and labels")
Labels = Annotated[
    str | None,
    _chats(help="Learn every assistant message, or only the last.", metavar="assistant|last"),
]
PromptColumn = Annotated[str | None, _chats(help="It comes before --column, and is not learned.")]
RejectedColumn = Annotated[
    str | None, _chats(help="Write preference pairs; --column is the chosen.")
]
ChatTemplate = Annotated[str | None, _chats(help="A template's file. Default: the model's own.")]
SanitizeControlTokens = Annotated[
    bool,
    _chats("--sanitize-control-tokens", help="Encode control tokens in messages as plain text."),
]


def job_options(arguments: Mapping[str, Any]) -> JobOptions:
    """Those of a command's arguments that are options of the file job."""
    names = {field.name for field in fields(JobOptions)}
    return JobOptions(**{name: value for name, value in arguments.items() if name in names})


def printable(text: str) -> str:
    """Users' text must not steer the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)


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
