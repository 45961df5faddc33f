"""What this installation can do, and what it would do with a tokenizer."""

import platform
from dataclasses import asdict
from importlib import metadata
from typing import Any

from raytok.engines.cuda.device import find_device
from raytok.settings import Settings
from raytok.tokenizer import Tokenizer

_PACKAGES = ("raytok", "tokenizers", "ray", "pyarrow", "cupy-cuda12x", "cupy-cuda13x")


def describe(source: str | None, revision: str | None = None) -> dict[str, dict[str, Any]]:
    settings = Settings()
    report = {"versions": _versions(), "devices": _devices(settings), "settings": asdict(settings)}
    if source is not None:
        report["tokenizer"] = _tokenizer(Tokenizer.load(source, revision=revision))
    return report


def _versions() -> dict[str, Any]:
    installed = {
        package.name: package.version
        for name in _PACKAGES
        for package in metadata.distributions(name=name)
    }
    return {"python": platform.python_version()} | installed


def _devices(settings: Settings) -> dict[str, Any]:
    try:
        return {"cuda": find_device(settings).name}
    except Exception as error:  # a driver or a compiler may raise anything
        return {"cuda": None, "why_not": str(error)}


def _tokenizer(tokenizer: Tokenizer) -> dict[str, Any]:
    core = tokenizer._core
    spec = core.spec
    return {
        "name": spec.name,
        "fingerprint": spec.fingerprint,
        "vocabulary_size": core.reference.id_limit,
        "engine": tokenizer.engine,
        "refusals": core.refusals,
        "safe_cuts": core.cascade.cuts is not None,
        "ids_before": list(spec.before),
        "ids_after": list(spec.after),
        "config_disagrees_about_bos": spec.config_adds_bos not in (None, bool(spec.before)),
        "chat_templates": list(spec.chat_templates),
    }
