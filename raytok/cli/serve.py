from typing import Annotated

from typer import Option

from raytok.cli import shared
from raytok.errors import SettingsError
from raytok.settings import API_KEY, MIB


def serve(
    tokenizer: Annotated[
        str | None, Option("--tokenizer", "-t", help="Needed unless --name joins a pool.")
    ] = None,
    host: Annotated[str, Option(help="0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    api_key: Annotated[
        str | None, Option(envvar=API_KEY, help="Require it as a bearer token, except on /health.")
    ] = None,
    name: Annotated[str | None, Option(help="Join the pool of this name, or start it.")] = None,
    max_body_bytes: Annotated[int, Option(min=1, help="Refuse larger requests.")] = 32 * MIB,
    max_model_len: Annotated[
        int | None, Option(min=1, help="Reported to clients. Default: the tokenizer's config.")
    ] = None,
    trust_request_chat_template: Annotated[
        bool, Option("--trust-request-chat-template", help="Run templates that requests bring.")
    ] = False,
    cpu_workers: shared.CpuWorkers = None,
    gpu_workers: shared.GpuWorkers = None,
    address: shared.Address = None,
    revision: shared.Revision = None,
) -> None:
    """Serve vLLM's /tokenize and /detokenize over HTTP, from a pool."""
    if tokenizer is None and name is None:
        raise SettingsError("pass --tokenizer, or the --name of a running pool")
    try:
        from raytok.server import process
        from raytok.server.limits import Limits
    except ModuleNotFoundError as error:
        raise SettingsError(
            f'serving needs {error.name}; install raytok with its extra, pip install ".[serve]"'
        ) from None
    from raytok.loading import files
    from raytok.loading.spec import load
    from raytok.pool.pool import client_of
    from raytok.server.pools import join_or_start
    from raytok.settings import Settings

    limits = Limits(api_key, max_body_bytes, max_model_len, trust_request_chat_template)
    with process.bind(host, port) as listener:  # first, since this fails quickest
        spec = None if tokenizer is None else load(files.find(tokenizer, revision), Settings())[0]
        with join_or_start(spec, name, address, gpu_workers, cpu_workers) as pool:
            process.run(client_of(pool), listener, limits)
