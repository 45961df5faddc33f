from typing import Annotated, Any

from typer import Argument, Option

from raytok.cli import shared
from raytok.datasets.options import PackOptions


def pack(
    folders: Annotated[list[str], Argument(help="What raytok encode wrote.")],
    output: shared.Output,
    length: Annotated[int, Option(help="The ids in a row.")],
    strategy: Annotated[
        str, Option(help="concat fills every row; best-fit keeps documents whole.")
    ] = PackOptions.strategy,
    overlong: Annotated[
        str, Option(help="For a document longer than a row: split, truncate or drop.")
    ] = PackOptions.overlong,
    shuffle: Annotated[
        int | None, Option(metavar="SEED", help="Shuffle the documents of all the input.")
    ] = None,
    validation: Annotated[
        float, Option(metavar="SHARE", help="Set this share of the documents aside.")
    ] = 0,
    format: shared.OutputFormat = PackOptions.format,
    overwrite: shared.Overwrite = False,
    cpu_workers: Annotated[int | None, Option(help="Default: this process's threads.")] = None,
    address: shared.Address = None,
) -> None:
    """Lay encoded documents into rows of one length. Run it again to carry on where it stopped."""
    from contextlib import nullcontext

    from raytok.cli.workers import Workers
    from raytok.datasets.jobs.pack.job import PackJob
    from raytok.datasets.plan.inputs import without_secrets
    from raytok.datasets.runner import LocalRunner
    from raytok.loading.spec import blank_spec
    from raytok.settings import Settings

    options = PackOptions(
        length=length, strategy=strategy, overlong=overlong, shuffle=shuffle,
        validation=validation, format=format,
    )  # fmt: skip
    job = PackJob(folders, output, options, overwrite)
    with (
        shared.progress_bar("Packing") as progress,
        nullcontext(LocalRunner(None, Settings().threads))
        if cpu_workers is None and address is None
        else Workers(0, cpu_workers, address).pool_runner(blank_spec()) as runner,
    ):
        summary = job.run(runner, progress)
    print(_closing_line(summary, without_secrets(output)))


def _closing_line(summary: dict[str, Any], output: str) -> str:
    validation = summary["validation"] or {"tokens": 0, "rows": 0}
    notes = {
        f"in {validation['rows']:,} rows for validation": validation["tokens"],
        f"dropped with {summary['dropped_documents']:,} documents": summary["dropped_tokens"],
        f"cut from {summary['truncated_documents']:,} documents": summary["truncated_tokens"],
    }
    return (
        f"{summary['input_documents']:,} documents, {summary['input_tokens']:,} tokens: "
        f"{summary['tokens']:,} in {summary['rows']:,} rows"
        + "".join(f", {tokens:,} {what}" for what, tokens in notes.items() if tokens)
        + f"; rows are {summary['fill']:.2%} full"
        + f"; {summary['resumed_shards']:,} parts were done already"
        * bool(summary["resumed_shards"])
        + f" -> {output}"
    )
