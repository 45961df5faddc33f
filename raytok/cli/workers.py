"""Where a command's tasks run: on a pool if one is asked for or there is a GPU, else here."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import NamedTuple

from raytok.core.core import Core
from raytok.datasets.jobs.count import Count
from raytok.datasets.jobs.encode import Job
from raytok.datasets.processes import ProcessRunner
from raytok.datasets.runner import LocalRunner, Runner
from raytok.engines.cuda.device import find_device
from raytok.errors import EngineError
from raytok.loading.reference import Reference
from raytok.loading.spec import Spec
from raytok.settings import MIB, Settings

MIN_POOL_BYTES = 64 * MIB
"""Less input is done before Ray has started."""


class Workers(NamedTuple):
    gpus: int | None
    cpus: int | None
    address: str | None
    max_gpus: int | None = None
    max_cpus: int | None = None

    @property
    def are_asked_for(self) -> bool:
        return any(flag is not None for flag in self)

    @contextmanager
    def runner_for(self, job: Job | Count, spec: Spec, reference: Reference) -> Iterator[Runner]:
        settings = Settings()
        is_large = sum(file.size for file in job.files) > MIN_POOL_BYTES
        if not (self.are_asked_for or (is_large and (os.getenv("RAY_ADDRESS") or _has_gpu()))):
            core = Core.without_cuda(spec, settings, reference)
            if job.options.is_rendered:
                with closing(ProcessRunner(core)) as runner:
                    yield runner
            else:
                yield LocalRunner(core, settings.threads)
            return
        if isinstance(job, Job):
            job.check_folder()
        from raytok.pool.client.jobs import PoolRunner
        from raytok.pool.control import cluster
        from raytok.pool.pool import Pool, client_of

        settings = Settings(local_bytes=0)
        if not cluster.is_running(self.address):  # the job's own Ray has no other tasks
            settings = replace(settings, spare_cpu_share=0)
        with Pool(
            spec, self.gpus, self.cpus, max_gpu_workers=self.max_gpus,
            max_cpu_workers=self.max_cpus, address=self.address, settings=settings,
        ) as pool:  # fmt: skip
            yield PoolRunner(client_of(pool))


def _has_gpu() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")  # without a driver, CuPy need not be imported
        find_device(Settings())
    except (OSError, EngineError):
        return False
    return True


@contextmanager
def runner_without_a_tokenizer(cpus: int | None, address: str | None) -> Iterator[Runner]:
    if cpus is None and address is None:
        yield LocalRunner(None, Settings().threads)
        return
    from raytok.pool.tasks import task_runner

    with task_runner(cpus, address) as runner:
        yield runner
