"""Answers checked requests. `Tokenizer` and the pool's workers are both shells around this."""

from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from importlib import import_module
from typing import Any, Self

import numpy as np

from raytok.data.documents import Documents
from raytok.data.rows import Rows
from raytok.engines.base import KINDS, NO_PROMPTS, Options, Prompts, ServesPrompts
from raytok.engines.cascade import Cascade
from raytok.engines.cuda.engine import CudaEngine, DeviceRows
from raytok.engines.probe import TEXTS
from raytok.engines.selection import start_engines
from raytok.errors import EngineError, InputError
from raytok.forks import lazy
from raytok.frontend.chat import render
from raytok.frontend.prefix_cache import MIN_PROMPT_CHARACTERS, Lookup, PrefixCache
from raytok.frontend.request import Chat, Prompt, Shape
from raytok.frontend.sanitize import Sanitizer
from raytok.loading.reference import Reference
from raytok.loading.spec import Spec
from raytok.settings import Settings
from raytok.tokens import Ids

Request = Prompt | Chat
Part = str | Ids

_UNFRAMED = {split: Options(split_special_tokens=split) for split in (False, True)}


class Core:
    def __init__(
        self,
        spec: Spec,
        settings: Settings,
        kinds: tuple[str, ...],
        required: str = "",
        reference: Reference | None = None,
    ) -> None:
        """Starts the engines of `kinds` that work. If `required` does not, that is an error."""
        self.spec, self._arguments = spec, (spec, settings, kinds, required)
        self.reference = reference or Reference(spec.json, spec.name, settings)
        engines, self.refusals = start_engines(self.reference, settings, kinds, required)
        self.cascade = Cascade(engines, self.reference, settings)
        self.engine = engines[0]
        self.decoder = next(filter(None, (engine.decoder for engine in engines)))
        self.prompts: Prompts = NO_PROMPTS
        if isinstance(self.engine, ServesPrompts):  # those too short for the prefix cache
            frame = Options(spec.before, spec.after)
            self.prompts = self.engine.prompts(frame, MIN_PROMPT_CHARACTERS - 1)
        self._caches = {
            "prompt": PrefixCache(settings.prompt_cache_bytes),
            "chat": PrefixCache(settings.chat_cache_bytes),
        }

    @classmethod
    def without_cuda(
        cls, spec: Spec, settings: Settings, reference: Reference | None = None
    ) -> Self:
        return cls(spec, settings, KINDS[1:], reference=reference)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts its own engines, with empty caches."""
        return Core, self._arguments

    @lazy
    def _sanitizer(self) -> Sanitizer:
        return Sanitizer(self.reference)

    def warm_up(self) -> None:
        """Do now what some request would otherwise wait for: compiling, and lazy imports."""
        _ = self.cascade.cuts
        if self.spec.chat_templates:
            import_module("raytok.frontend.templates")
        self.cascade.encode(Documents.of(TEXTS), Options(before=(0,)))
        self.cascade.reset()

    def metrics(self) -> dict[str, Any]:
        calls, nbytes, tokens = self.prompts.take_counts()
        self.cascade.count(self.engine, calls=calls, bytes=nbytes, tokens=tokens)
        caches = {name: cache.metrics() for name, cache in self._caches.items()}
        return self.cascade.metrics() | {"cache": caches}

    def reset(self) -> None:
        self.prompts.take_counts()
        self.cascade.reset()
        for cache in self._caches.values():
            cache.reset()

    def encode_documents(self, documents: Documents, shape: Shape) -> Rows:
        if shape.max_length is None:
            return self.cascade.encode(documents, shape.options)
        return shape.apply(self.cascade.encode(documents, shape.options.unframed))

    def encode_to_device(self, documents: Documents, shape: Shape) -> DeviceRows:
        if not isinstance(self.engine, CudaEngine):
            cause = self.refusals.get("cuda", f"engine={self.engine.name!r} was asked for")
            raise EngineError(f"device=True needs the cuda engine, but {cause}")
        finish = partial(self.encode_documents, shape=shape)
        try:
            if shape.max_length is not None:
                return self.engine.upload(finish(documents))
            rows, finished = self.engine.encode_to_device(documents, shape.options, finish)
        except (MemoryError, RuntimeError) as error:  # CuPy's. No other engine can stand in.
            self.cascade.count(self.engine, ["error"])
            raise EngineError(f"the ids cannot be left on the device: {error}") from error
        self.cascade.count(self.engine, (), **finished)
        return rows

    def encode_text(self, text: str, shape: Shape) -> Ids:
        try:  # checking it first would read all the text that the prefix cache is about to skip
            return self.encode_request(Prompt((text,), shape, len(text)))
        except InputError:
            Prompt.of(text, shape)  # raises again, with the position in the whole prompt
            raise

    def encode_request(self, request: Request) -> Ids:
        if (ids := self._encode_short(request)) is not None:
            return ids
        parts, lookup = self._plan(request)
        encoded = self._encode_texts(parts, request.shape.options.split_special_tokens)
        return self._assemble(request, parts, encoded, lookup)

    def encode_requests(self, requests: Sequence[Request]) -> list[Ids]:
        """All their text goes to the engine in one call, or two if they differ about splitting."""
        if len(requests) == 1:
            return [self.encode_request(requests[0])]
        plans = list(map(self._plan, requests))
        splits = [request.shape.options.split_special_tokens for request in requests]
        parts_by_split: dict[bool, list[Part]] = {False: [], True: []}
        for split, (parts, _) in zip(splits, plans, strict=True):
            parts_by_split[split] += parts
        encoded = [self._encode_texts(parts, split) for split, parts in parts_by_split.items()]
        return [
            self._assemble(request, parts, encoded[split], lookup)
            for request, split, (parts, lookup) in zip(requests, splits, plans, strict=True)
        ]

    def _encode_short(self, request: Request) -> Ids | None:
        options, max_length, _ = request.shape
        if not isinstance(request, Prompt) or len(request.parts) != 1 or max_length is not None:
            return None
        frame = options.before, options.after
        is_framed = frame == (self.spec.before, self.spec.after)
        if not is_framed and any(frame):
            return None
        ids = self.prompts.encode(request.parts[0], is_framed, options.split_special_tokens)
        return None if ids is None else np.frombuffer(ids, np.int32)

    def _encode_texts(self, parts: list[Part], split: bool) -> Iterator[Ids]:
        if not (texts := [part for part in parts if isinstance(part, str)]):
            return iter(())
        return iter(self.cascade.encode(Documents(texts), _UNFRAMED[split]))

    def _plan(self, request: Request) -> tuple[list[Part], Lookup | None]:
        """The request's parts, with what is cached of the first one already turned into ids."""
        parts = list(request.parts) if isinstance(request, Prompt) else self._render(request)
        cache, first = self._cache_for(request), parts[0] if parts else None
        if not (isinstance(first, str) and cache.wants(first) and self.cascade.cuts):
            return parts, None
        lookup = cache.look_up(first, request.shape.options.split_special_tokens, self.cascade.cuts)
        return [*lookup.known, *lookup.missing, *parts[1:]], lookup

    def _render(self, chat: Chat) -> list[Part]:
        if not chat.sanitize:
            return [render(self.spec, chat, chat.variables)]
        masked = render(self.spec, chat, self._sanitizer.mask(chat.variables))
        split = chat.shape.options.split_special_tokens
        return list(self._sanitizer.parts(masked, self.cascade.cuts, split))

    def _assemble(
        self, request: Request, parts: list[Part], encoded: Iterator[Ids], lookup: Lookup | None
    ) -> Ids:
        """`encoded` gives the ids of each part that is text."""
        pieces = [next(encoded) if isinstance(part, str) else part for part in parts]
        if lookup and self.cascade.cuts:
            self._cache_for(request).store(
                lookup, pieces[len(lookup.path) - 1 :], self.cascade.cuts
            )
        before, after = request.shape.options.before, request.shape.options.after
        if request.shape.max_length is None:
            return np.concatenate([_array(before), *pieces, _array(after)])
        ids, shape, bos = np.concatenate([_array(()), *pieces]), request.shape, self.spec.before
        # A BOS that a template or the caller's own ids put there is kept like one that we add.
        fits = len(bos + after) <= request.shape.max_length
        if fits and request.brings_own_bos and tuple(ids[: len(bos)]) == bos:
            shape, ids = shape.framed(bos, after), ids[len(bos) :]
        return shape.apply(Rows.one(ids)).ids

    def _cache_for(self, request: Request) -> PrefixCache:
        return self._caches["chat" if isinstance(request, Chat) else "prompt"]


@lru_cache(64)
def _array(ids: tuple[int, ...]) -> Ids:
    return np.array(ids, np.int32)
