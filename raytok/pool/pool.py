"""`Pool`, the public face of all this."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any, Self

import ray

from raytok.data.documents import Documents
from raytok.datasets.job import Job, Location, Progress
from raytok.datasets.options import Recipe
from raytok.errors import PoolError, SettingsError
from raytok.forks import lazy
from raytok.frontend.core import Core
from raytok.frontend.request import Chat, Prompt, Shape
from raytok.loading import files
from raytok.loading.reference import Reference
from raytok.loading.spec import Override, Spec, load
from raytok.pool.client import trace as reports
from raytok.pool.client.asynchronous import AsyncEncoder, local_core
from raytok.pool.client.dispatcher import Dispatcher
from raytok.pool.client.jobs import PoolRunner
from raytok.pool.client.policy import kind_of
from raytok.pool.client.tables import TableEncoder, encode_dataset
from raytok.pool.control import cluster
from raytok.pool.control.deployment import Fleet, check_counts, namespace_of
from raytok.pool.worker.answers import Decode, EncodeBatch
from raytok.settings import Settings, changed
from raytok.tokens import TokenIds, as_ids

logger = logging.getLogger("raytok")

Ref = Any
"""A `ray.ObjectRef`."""


class Pool:
    """Tokenizer workers on Ray: one for each GPU, and some on CPUs for the small requests.

    It joins the running Ray (or the one at `address`), or else starts a private one. A worker
    count of None fits the cluster, and grows as nodes are added. A pool with a `name` outlives its
    creator, and others join it with `Pool.connect`. The other arguments, and every method's
    `options`, are `Tokenizer`'s.

    >>> import ray
    >>> with Pool("openai-community/gpt2", cpu_workers=1) as pool:
    ...     ray.get(pool.encode("Hello, world"))
    TokenIds([15496, 11, 995])
    """

    def __init__(
        self,
        source: files.Source | Spec,
        gpu_workers: int | None = None,
        cpu_workers: int | None = None,
        *,
        name: str | None = None,
        address: str | None = None,
        add_bos: Override = None,
        add_eos: Override = None,
        revision: str | None = None,
        cache_dir: files.Source | None = None,
        token: str | bool | None = None,
        settings: Settings | None = None,
    ) -> None:
        settings = settings or Settings()
        check_counts(gpu_workers, cpu_workers)
        if name is not None and not (isinstance(name, str) and name):
            raise SettingsError(f"name is {name!r}; expected None or some text")
        spec, reference = (
            (source, None)
            if isinstance(source, Spec)
            else load(files.find(source, revision, cache_dir, token), settings, add_bos, add_eos)
        )
        with ExitStack() as on_close, ExitStack() as on_failure:
            resources = cluster.private_resources(gpu_workers, cpu_workers, settings.cuda_emulator)
            on_close.enter_context(cluster.connection(address, **resources))
            fleet = Fleet.create(spec, settings, name)
            on_failure.callback(fleet.destroy)
            workers = fleet.hire(gpu_workers, cpu_workers)
            # Loading holds the GIL, so it is done now and not under someone's event loop.
            local = local_core(spec, settings, reference) if settings.local_bytes else None
            gpus_required = gpu_workers is not None or cpu_workers == 0
            fleet.crew.await_ready(workers, gpus_required)
            self._attach(fleet, local, owner=name is None)
            on_failure.pop_all()
            self._on_close = on_close.pop_all()
        kinds = list(map(kind_of, self._dispatcher.policy.routes))
        differences = ", ".join(f"{key}={value}" for key, value in changed(settings).items())
        logger.info(
            f"serving {spec.name} with {kinds.count('gpu')} GPU and {kinds.count('cpu')} CPU "
            f"workers; settings that differ from the defaults: {differences or 'none'}"
        )

    @classmethod
    def connect(cls, name: str, *, address: str | None = None) -> Pool:
        """Join a pool that was started with this `name`. Its tokenizer and settings apply."""
        return cls._connect(name, address, with_local_engine=True)

    @classmethod
    def _connect(cls, name: str, address: str | None, with_local_engine: bool) -> Pool:
        if not cluster.is_running(address):
            raise PoolError(
                f"no Ray is running that could hold the pool {name!r}; "
                "pass its address, or auto for a private one on this machine"
            )
        return cls._join(namespace_of(name), address, with_local_engine)

    @classmethod
    def _join(
        cls, namespace: str, address: str | None = None, with_local_engine: bool = False
    ) -> Pool:
        pool = cls.__new__(cls)
        with ExitStack() as on_close:
            on_close.enter_context(cluster.connection(address))
            fleet = Fleet.find(namespace)
            wants_local = with_local_engine and fleet.settings.local_bytes
            pool._attach(fleet, local_core(fleet.spec, fleet.settings) if wants_local else None)
            pool._on_close = on_close.pop_all()
        return pool

    def _attach(self, fleet: Fleet, local: Core | None, owner: bool = False) -> None:
        self._fleet, self._spec, self._owner = fleet, fleet.spec, owner
        self._dispatcher = Dispatcher(fleet)
        if not self._dispatcher.policy.routes:
            self._dispatcher.close()
            raise PoolError("the pool has no workers: cpu_workers is 0, and no GPU is free")
        self._async = AsyncEncoder(fleet.spec, self._dispatcher)
        if local:
            self._async.adopt(local)

    @lazy
    def _reference(self) -> Reference:
        local, spec = self._async.local, self._spec
        return local.reference if local else Reference(spec.json, spec.name, self._fleet.settings)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pool can be passed to Ray tasks and actors, which then call its workers directly."""
        return _shared_client, (self._fleet.shipment.namespace,)

    # ---- Requests. Each returns an ObjectRef at once.

    def encode(self, prompt: Any, **options: Any) -> Ref:
        """A ref to the `TokenIds` of one prompt."""
        request = Prompt.of(prompt, Shape.of(self._spec, **options))
        return self._dispatcher.send(request, request.nbytes, request.landmarks())

    def encode_batch(self, texts: Any, **options: Any) -> Ref:
        """A ref to a `large_list<int32>` array, encoded by one worker."""
        request = EncodeBatch(Documents.of(texts), Shape.of(self._spec, **options))
        return self._dispatcher.send(request, request.documents.nbytes)

    def encode_chat(
        self,
        messages: Any,
        tools: Any = None,
        add_generation_prompt: bool = True,
        sanitize_control_tokens: bool = False,
        **options: Any,
    ) -> Ref:
        """A ref to the `TokenIds` of a chat. The worker renders it."""
        chat = Chat.of(
            self._spec, messages, tools, add_generation_prompt, sanitize_control_tokens, **options
        )
        return self._dispatcher.send(chat, chat.nbytes, chat.landmarks())

    def decode(self, ids: Any, skip_special_tokens: bool = False) -> Ref:
        """A ref to the text of some ids."""
        request = Decode(as_ids(ids), skip_special_tokens)
        return self._dispatcher.send(request, request.ids.nbytes)

    async def encode_async(self, prompt: Any, **options: Any) -> TokenIds:
        """For servers. It never blocks the event loop, and answers even if the pool is gone.

        A prompt under `local_bytes` is encoded in this process. Others are batched, and retried
        on another worker if theirs fails.
        """
        return await self._async.encode(prompt, Shape.of(self._spec, **options))

    def cancel(self, ref: Ref) -> bool:
        """Stop a request unless it is being encoded. False if it had already been answered."""
        return self._dispatcher.cancel(ref)

    def as_completed(self, refs: Iterable[Ref]) -> Iterator[Ref]:
        """The refs in the order in which they are answered, without fetching their results."""
        waiting = list(dict.fromkeys(refs))
        while waiting:
            ray.wait(waiting, fetch_local=False)
            ready, waiting = ray.wait(
                waiting, num_returns=len(waiting), timeout=0, fetch_local=False
            )
            yield from ready

    # ---- Datasets

    def encode_dataset(self, data: Any, column: str = "text", **options: Any) -> Any:
        """The data with an `input_ids` column added. Null text gets null ids.

        A `pyarrow.Table`, a Hugging Face `Dataset` or a `ray.data.Dataset` (lazily) comes back as
        what it was. A `RecordBatchReader` or `pyarrow.dataset` is streamed, in order, as a reader.
        """
        encoder = TableEncoder(self._dispatcher, column, Shape.of(self._spec, **options))
        return encode_dataset(data, encoder, partial(self.encode_dataset, column=column, **options))

    def encode_files(
        self,
        inputs: Location | Iterable[Location],
        output: Location,
        *,
        overwrite: bool = False,
        progress: Progress | None = None,
        **options: Any,
    ) -> dict[str, Any]:
        """The job of `raytok encode`, whose flags are the `options`. Returns its counts.

        `progress` is called with the bytes done and the bytes in all.
        """
        known = [field.name for field in fields(Recipe)]
        if unknown := options.keys() - known:
            raise SettingsError(f"no option {min(unknown)!r}; there are {', '.join(known)}")
        job = Job(self._spec, self._reference, inputs, output, Recipe(**options), overwrite)
        return job.run(runner_of(self), progress)

    # ---- Control

    def metrics(self) -> dict[str, Any]:
        """`Tokenizer.metrics` summed, with `"requests"`, `"queue_depth"` and `"latency_s"`, and
        the same for each of the `"workers"` that answer, with its `"kind"`, `"pid"` and so on."""
        self._dispatcher.check_open()
        names, local = list(self._dispatcher.policy.routes), self._async.local
        workers = self._fleet.crew.ask("report", names)
        totals = reports.add_up(
            [workers[name] for name in sorted(workers)], local.metrics() if local else None
        )
        return totals | {"silent_workers": [name for name in names if name not in workers]}

    @contextmanager
    def trace(self, path: str | os.PathLike[str]) -> Iterator[None]:
        """Record this client's calls to workers, as a file for `chrome://tracing` or Perfetto."""
        trace = reports.Trace()
        self._dispatcher.on_send = trace.add
        try:
            yield
            self._dispatcher.wait_until_idle()
        finally:
            self._dispatcher.on_send = None
            trace.write(Path(path))

    def reset(self) -> None:
        """Empty the prefix caches and zero the metrics. Requests under way are not disturbed."""
        self._dispatcher.check_open()
        self._fleet.crew.ask("reset", list(self._dispatcher.policy.routes))
        if self._async.local:
            self._async.local.reset()

    def resize(self, gpu_workers: int | None = None, cpu_workers: int | None = None) -> None:
        """Change how many workers there are; None leaves a kind alone. No request is lost."""
        self._dispatcher.check_open()
        check_counts(gpu_workers, cpu_workers)
        self._fleet.resize(gpu_workers, cpu_workers, self._dispatcher.policy.routes)
        self._dispatcher.refresh()

    def close(self) -> None:
        """Wait for this client's requests, then end the pool. A named pool is left running."""
        self._close(destroy=self._owner)

    def shutdown(self) -> None:
        """Like `close`, but ends a named pool too, for all its clients."""
        self._close(destroy=True)

    def _close(self, destroy: bool, wait: bool = True) -> None:
        with self._on_close:
            if wait:
                self._dispatcher.wait_until_idle()
            was_open = not self._dispatcher.closed
            self._dispatcher.close()
            if destroy and was_open and self._fleet.connected:
                self._fleet.destroy()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._close(destroy=self._owner, wait=kind is None)


def runner_of(pool: Pool) -> PoolRunner:
    return PoolRunner(pool._fleet, pool._dispatcher)


_clients: dict[str, Pool] = {}


def _shared_client(namespace: str) -> Pool:
    """One for each pool in each process, however often it is unpickled there."""
    for known in [key for key, pool in _clients.items() if pool._dispatcher.pool_has_ended]:
        del _clients[known]
    if namespace not in _clients:
        _clients[namespace] = Pool._join(namespace)
    return _clients[namespace]
