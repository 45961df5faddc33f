import json
from typing import Annotated

from typer import Option

from raytok.cli import shared


def capabilities(
    tokenizer: Annotated[
        str | None, Option("--tokenizer", "-t", help="Also say how this one would be served.")
    ] = None,
    as_json: shared.AsJson = False,
    revision: shared.Revision = None,
) -> None:
    """Show versions, the GPU and the settings, and which engine serves a tokenizer and why."""
    from raytok.capabilities import describe

    report = describe(tokenizer, revision)
    if as_json:
        print(json.dumps(report, indent=2))
        return
    for section, entries in report.items():
        print(f"{section}:", *(f"  {name}: {value}" for name, value in entries.items()), sep="\n")
