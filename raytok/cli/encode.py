from typing import Annotated, Any

from typer import Option

from raytok.cli import shared
from raytok.datasets.options import JobOptions

POOL_START_S = 7.0
"""What Ray and its workers take to start and stop. A shorter job runs in this process."""


def encode(
    inputs: shared.Inputs,
    tokenizer: shared.TokenizerSource,
    output: Annotated[str, Option("--output", "-o", help="The folder for the parts.")],
    column: shared.Column = JobOptions.column,
    format: Annotated[str, Option(help="parquet, arrow or megatron.")] = JobOptions.format,
    keep: Annotated[list[str] | None, Option(help="Columns to pass through, as id,url.")] = None,
    append_eod: Annotated[str | None, Option(help="A token to end each document with.")] = None,
    split_special_tokens: shared.SplitSpecialTokens = False,
    add_special_tokens: Annotated[bool, Option(help="Add the tokenizer's BOS and EOS.")] = True,
    add_bos: Annotated[bool | None, Option(help="Overrule the tokenizer about BOS.")] = None,
    add_eos: Annotated[bool | None, Option(help="Overrule the tokenizer about EOS.")] = None,
    max_length: Annotated[int | None, Option(help="Keep at most so many ids a document.")] = None,
    input_format: shared.InputFormat = None,
    text_unit: shared.TextUnit = JobOptions.text_unit,
    skip_bad_rows: shared.SkipBadRows = False,
    shard_bytes: Annotated[
        int, Option(help="About how much text goes in a part.")
    ] = JobOptions.shard_bytes,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Discard an earlier job's parts.")
    ] = False,
    cpu_workers: shared.CpuWorkers = None,
    gpu_workers: shared.GpuWorkers = None,
    address: shared.Address = None,
    revision: shared.Revision = None,
) -> None:
    """Tokenize files into a folder of parts. Run it again to carry on where it stopped."""
    from dataclasses import replace

    from raytok.datasets.job import Job
    from raytok.datasets.runner import LocalRunner
    from raytok.frontend.core import Core
    from raytok.loading import files
    from raytok.loading.spec import load
    from raytok.settings import Settings

    settings = replace(Settings(), local_bytes=0)
    options = JobOptions(
        column=column,
        keep=tuple(name for names in keep or () for name in names.split(",")),
        format=format,
        shard_bytes=shard_bytes,
        input_format=input_format,
        text_unit=text_unit,
        skip_bad_rows=skip_bad_rows,
        append_eod=append_eod,
        add_special_tokens=add_special_tokens,
        split_special_tokens=split_special_tokens,
        max_length=max_length,
    )
    spec, reference = load(files.find(tokenizer, revision), settings, add_bos, add_eos)
    job = Job(spec, reference, inputs, output, options, overwrite)

    wants_pool = (cpu_workers, gpu_workers, address) != (None, None, None)
    core = None if wants_pool else Core.without_cuda(spec, settings, reference)
    with shared.progress_bar("Encoding") as progress:
        if core and job.is_quicker_than(POOL_START_S, core):
            summary = job.run(LocalRunner(core, settings.threads), progress)
        else:
            job.check_folder()
            from raytok.pool.client.jobs import PoolRunner
            from raytok.pool.control import cluster
            from raytok.pool.pool import Pool, client_of

            if not cluster.is_running(address):  # the job's own Ray has no other tasks
                settings = replace(settings, spare_cpu_share=0)
            with Pool(spec, gpu_workers, cpu_workers, address=address, settings=settings) as pool:
                summary = job.run(PoolRunner(client_of(pool)), progress)
    print(_closing_line(summary, output))


def _closing_line(summary: dict[str, Any], output: str) -> str:
    megabytes = (summary["bytes"] - summary["resumed_bytes"]) / 1e6
    engines = ", ".join(f"{name} {nbytes:,} B" for name, nbytes in summary["engines"].items())
    notes = {
        "parts were done already": summary["resumed_shards"],
        "null rows": summary["nulls"],
        "rejected rows": summary["rejected"],
        "lone surrogates replaced": summary["surrogates"],
    }
    return (
        f"{summary['documents']:,} documents, {summary['tokens']:,} tokens, "
        f"{megabytes / summary['seconds']:.1f} MB/s, engines: {engines or 'none'}"
        + "".join(f"; {count:,} {what}" for what, count in notes.items() if count)
        + f" -> {output}"
    )
