"""raytok's engines for a `tokenizers` object that someone else owns, and may change."""

import threading
from typing import Any

from raytok.core.core import Core
from raytok.forks import renew_now_and_after_forks
from raytok.loading import files
from raytok.loading.spec import load
from raytok.settings import Settings

ENCODING = ("normalizer", "pre_tokenizer", "post_processor")
DECODING = ("decoder",)
_DESCRIBED_BYTES_PER_CHARACTER = 256
"""Describing so much of a stage takes as long as `tokenizers` takes to encode a character."""


class Compiled:
    """A shallow copy of a tokenizer shares this, as it shares the backend. A deep copy starts with
    the same engines. A pickle has none until it is used."""

    def __init__(self) -> None:
        self.core: Core | None = None
        self.has_one_type = False
        """Whether every token type id of a single text is 0."""
        self._stages: dict[str, bytes | None] = {}
        renew_now_and_after_forks(self)

    def renew(self) -> None:
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Compiled, ()

    def __deepcopy__(self, _: object) -> "Compiled":
        copy = Compiled()
        with self._lock:
            copy.core, copy.has_one_type, copy._stages = self.core, self.has_one_type, self._stages
        return copy

    def forget(self) -> None:
        self._stages = {}

    def pays_for(self, text: str) -> bool:
        """T5's normalizer is so large that checking it for changes outlasts a short text."""
        size = len(self._stages.get("normalizer") or b"")
        return len(text) >= size // _DESCRIBED_BYTES_PER_CHARACTER

    def core_for(self, backend: Any, stages: tuple[str, ...]) -> Core | None:
        """Made again if one of `stages` has changed, or the vocabulary has grown. None if it would
        only run `tokenizers`."""
        if (current := _describe(backend, stages)) is None:
            return None
        with self._lock:
            has_grown = self.core and backend.id_to_token(self.core.reference.id_limit) is not None
            if has_grown or not current.items() <= self._stages.items():
                if (whole := _describe(backend, ENCODING + DECODING)) is None:
                    return None
                self.core, self._stages = _compile(backend), whole
                self.has_one_type = bool(self.core) and not any(backend.encode("a").type_ids)
            return self.core


def _describe(backend: Any, names: tuple[str, ...]) -> dict[str, bytes | None] | None:
    stages = {name: getattr(backend, name) for name in names}
    try:
        return {name: None if s is None else s.__getstate__() for name, s in stages.items()}
    except Exception:  # a stage written in Python cannot be serialised
        return None


def _compile(backend: Any) -> Core | None:
    settings = Settings()
    spec, reference = load(
        files.in_memory("the transformers tokenizer", backend.to_str()), settings
    )
    core = Core.without_cuda(spec, settings, reference)  # the card belongs to the model
    core.warm_up()
    return core if core.engine.kind == "cpu" else None
