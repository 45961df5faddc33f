from typing import Annotated

from typer import Exit, Option

from raytok.cli import shared
from raytok.datasets.options import JobOptions


def verify(
    inputs: shared.Inputs,
    tokenizer: shared.TokenizerSource,
    engine: Annotated[str, Option(help="auto, cuda, cpu or reference.")] = "auto",
    column: shared.Column = JobOptions.column,
    text_template: shared.TextTemplate = None,
    input_format: shared.InputFormat = None,
    text_unit: shared.TextUnit = JobOptions.text_unit,
    delimiter: shared.Delimiter = None,
    quoting: shared.Quoting = None,
    skip_rows: shared.SkipRows = 0,
    no_header: shared.NoHeader = False,
    encoding: shared.Encoding = None,
    skip_bad_rows: shared.SkipBadRows = False,
    split_special_tokens: shared.SplitSpecialTokens = False,
    revision: shared.Revision = None,
) -> None:
    """Check that an engine gives your files the ids of tokenizers. Exits with 1 if not."""
    options = shared.job_options(locals())
    from raytok.datasets.jobs import verify
    from raytok.tokenizer import Tokenizer

    core = Tokenizer.load(tokenizer, engine, revision=revision)._core
    with shared.progress_bar("Verifying") as progress:
        verdict = verify.verify(core, inputs, options, progress)
    if verdict.difference:
        print(verdict.difference)
        raise Exit(1)
    finished = core.metrics()["bytes"]
    share = finished[core.engine.kind] / max(sum(finished.values()), 1)
    print(
        f"{verdict.documents:,} documents, {verdict.tokens:,} tokens: the {core.engine.name} "
        f"engine equals the reference, and finished {share:.1%} of the bytes itself"
    )
