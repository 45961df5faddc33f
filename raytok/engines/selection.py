"""Starts the engines that a tokenizer will use."""

import logging
from functools import cache

from raytok.engines.base import KINDS, Engine
from raytok.engines.cuda.device import NoDevice, find_device
from raytok.engines.probe import probe
from raytok.engines.reference import ReferenceEngine
from raytok.errors import EngineError, SettingsError
from raytok.forks import importing
from raytok.loading.reference import Reference
from raytok.settings import Settings

logger = logging.getLogger("raytok")

_HOW_TO_BUILD = (
    "raytok's C++ extension is not built, so the far slower reference encodes. Install Python's "
    "headers (python3-dev on Debian) and a C++20 compiler, then reinstall raytok with no cache, "
    "and with -v to see the build"
)


class _NotBuilt(EngineError):
    pass


def candidates(engine: str) -> tuple[str, ...]:
    """The kinds of engine that `engine=` may use, fastest first."""
    if engine not in ("auto", *KINDS):
        raise SettingsError(f"engine is {engine!r}; expected auto, {', '.join(KINDS)}")
    return KINDS if engine == "auto" else KINDS[KINDS.index(engine) :]


def start_engines(
    reference: Reference, settings: Settings, kinds: tuple[str, ...], required: str
) -> tuple[list[Engine], dict[str, str]]:
    """Those of `kinds` that start and pass the probe, and why each of the others does not."""
    engines: list[Engine] = []
    refusals = {}
    for kind in kinds[:-1]:
        try:
            engine = _start(kind, reference, settings)
            probe(engine, reference, settings)
        except Exception as error:  # a driver or a compiler may raise anything
            message = f"the {kind} engine cannot serve {reference.name}: {error}"
            if kind == required:
                raise EngineError(message) from error
            is_known = isinstance(error, NoDevice | _NotBuilt)
            logger.log(logging.INFO if is_known else logging.WARNING, message)
            refusals[kind] = str(error)
        else:
            engines.append(engine)
    return [*engines, ReferenceEngine(reference)], refusals


def _start(kind: str, reference: Reference, settings: Settings) -> Engine:
    device = find_device(settings) if kind == "cuda" else None
    try:
        with importing:
            from raytok.engines.native.engine import NativeEngine
    except ImportError as error:
        _warn_not_built()
        raise _NotBuilt(f"{_HOW_TO_BUILD} ({error})") from None
    if device is None:
        return NativeEngine(reference, settings)
    with importing:  # its host loops are in the extension
        from raytok.engines.cuda.engine import CudaEngine
    return CudaEngine(reference, device, settings)


@cache
def _warn_not_built() -> None:
    logger.warning(_HOW_TO_BUILD)
