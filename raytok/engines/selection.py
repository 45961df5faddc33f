"""Starts the engines that a tokenizer will use."""

import logging

from raytok.engines.cpu import CpuEngine
from raytok.engines.cuda.device import NoDevice, open_device
from raytok.engines.cuda.engine import CudaEngine
from raytok.engines.engine import KINDS, Engine
from raytok.engines.probe import probe
from raytok.engines.reference import ReferenceEngine
from raytok.errors import EngineError, SettingsError
from raytok.settings import Settings
from raytok.spec.reference import Reference

logger = logging.getLogger("raytok")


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
        engine: Engine
        try:
            if kind == "cuda":
                engine = CudaEngine(reference, open_device(settings), settings)
            else:
                engine = CpuEngine(reference, settings)
            probe(engine, reference)
        except Exception as error:  # a driver or a compiler may raise anything
            message = f"the {kind} engine cannot serve {reference.name}: {error}"
            if kind == required:
                raise EngineError(message) from error
            logger.log(logging.INFO if isinstance(error, NoDevice) else logging.WARNING, message)
            refusals[kind] = str(error)
        else:
            engines.append(engine)
    return [*engines, ReferenceEngine(reference)], refusals
