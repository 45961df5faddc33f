"""The `raytok` command. Each command imports what it needs, so that `--help` is quick."""

import logging
import sys

import typer

from raytok.cli.capabilities import capabilities
from raytok.cli.encode import encode
from raytok.cli.merge import merge
from raytok.cli.verify import verify
from raytok.errors import RaytokError

USER_ERROR = 2

app = typer.Typer(
    help="Tokenize with exactly the ids of Hugging Face tokenizers, on GPUs and CPUs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (encode, merge, verify, capabilities):
    app.command()(command)


def main() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("raytok: %(message)s"))
    logging.getLogger("raytok").addHandler(handler)
    try:
        app(prog_name="raytok")
    except RaytokError as error:
        print(f"raytok: {error}", file=sys.stderr)
        sys.exit(USER_ERROR)
