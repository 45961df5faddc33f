"""The service behind `--no-ray`, which answers before its fast engine is ready."""

import threading

from raytok.core.core import Core
from raytok.loading.reference import Reference
from raytok.loading.spec import Spec
from raytok.server.service import LocalService
from raytok.settings import Settings

CACHED_START_S = 0.2
"""An engine whose tables are in the cache starts in less. Compiling them takes seconds."""


def start_service(spec: Spec, reference: Reference, settings: Settings) -> LocalService:
    """The reference serves while the tables are compiled. The ids are the same."""
    service = LocalService(Core(spec, settings, ("reference",), reference=reference))

    def upgrade() -> None:
        core = Core.without_cuda(spec, settings)  # its probe needs a reference to itself
        core.warm_up()
        service.core = core

    thread = threading.Thread(target=upgrade, name="raytok-compile", daemon=True)
    thread.start()
    thread.join(CACHED_START_S)
    return service
