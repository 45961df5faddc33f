"""Answers checked requests. `Tokenizer` and the pool's workers are both shells around this."""

from collections.abc import Iterator, Sequence
from importlib import import_module
from typing import Any, NamedTuple, Self, cast

import numpy as np
import pyarrow as pa

from raytok.chat.render import render
from raytok.chat.request import Chat, Prompt
from raytok.chat.sanitize import Sanitizer
from raytok.core.gpu import Gpu, on_host
from raytok.core.prefix_cache import MIN_PROMPT_CHARACTERS, Lookup, PrefixCache
from raytok.data.documents import Documents
from raytok.data.rows import Rows
from raytok.engines.base import KINDS, NO_PROMPTS, Engine, Prompts, ServesPrompts
from raytok.engines.cascade import Cascade
from raytok.engines.cuda.interface import DeviceRows
from raytok.engines.options import EncodeOptions
from raytok.engines.probe import TEXTS
from raytok.engines.selection import start_engines
from raytok.errors import EngineError, InputError
from raytok.forks import lazy
from raytok.loading.reference import Reference
from raytok.loading.spec import Spec
from raytok.settings import Settings
from raytok.tokens import Ids

MAX_GPU_CACHED_CHARACTERS = 512 * 1024
"""A longer prompt that the GPU takes passes the prefix cache by, which would copy it twice more."""

Part = str | Ids


class _Plan(NamedTuple):
    parts: list[Part]
    """What is cached of the first one has been turned into ids already."""
    lookup: Lookup | None
    masked: str | None
    """The text of a chat that is being sanitised."""

    @property
    def is_one_text(self) -> bool:
        return len(self.parts) == 1 and isinstance(self.parts[0], str) and self.lookup is None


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
        self.spec, self.settings = spec, settings
        self._arguments = spec, settings, kinds, required
        self.reference = reference or Reference(spec.json, spec.name, settings)
        engines, self.refusals = start_engines(self.reference, settings, kinds, required)
        self.cascade = Cascade(engines, self.reference, settings)
        self.decoder = next(filter(None, (engine.decoder for engine in engines)))
        self._gpu, self._for_prompts = None, engines[0]
        if engines[0].kind == "cuda":
            self._gpu = Gpu(cast(Any, engines[0]), self.cascade, self.decoder)
            # An emulator's speed says nothing, so it keeps every call.
            if required != "cuda" and engines[0].name == "cuda" and engines[1].kind == "cpu":
                self._gpu.measure(settings, self.reference.key)
            if not self.cascade.crossover.favours_gpu(MIN_PROMPT_CHARACTERS - 1):
                self._for_prompts = engines[1]
        self.prompts: Prompts = NO_PROMPTS
        if isinstance(self._for_prompts, ServesPrompts):  # those too short for the prefix cache
            frame = EncodeOptions.of(spec)
            self.prompts = self._for_prompts.prompts(frame, MIN_PROMPT_CHARACTERS - 1)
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

    @property
    def engine(self) -> Engine:
        return self.cascade.engines[0]

    @property
    def gpu(self) -> Gpu | None:
        """A forked child has none."""
        return self._gpu if self.engine.kind == "cuda" else None

    @lazy
    def sanitizer(self) -> Sanitizer:
        return Sanitizer(self.reference)

    def warm_up(self) -> None:
        """Do now what some request would otherwise wait for: compiling, and lazy imports."""
        _ = self.cascade.cuts
        if self.spec.chat_templates:
            import_module("raytok.chat.jinja.environment")
        self.cascade.encode(Documents.of(TEXTS), EncodeOptions(before=(0,)))
        self.cascade.reset()

    def metrics(self) -> dict[str, Any]:
        calls, nbytes, tokens = self.prompts.take_counts()
        self.cascade.count(self._for_prompts, calls=calls, bytes=nbytes, tokens=tokens)
        caches = {name: cache.metrics() for name, cache in self._caches.items()}
        return self.cascade.metrics() | {"cache": caches}

    def reset(self) -> None:
        self.prompts.take_counts()
        self.cascade.reset()
        for cache in self._caches.values():
            cache.reset()

    def encode_documents(self, documents: Documents, options: EncodeOptions) -> Rows:
        return self.cascade.encode(documents, options)

    def encode_to_device(self, documents: Documents, options: EncodeOptions) -> DeviceRows:
        if self.gpu:
            return self.gpu.encode_to_device(documents, options)
        cause = self.refusals.get("cuda", f"engine={self.engine.name!r} was asked for")
        if self._gpu:
            cause = "a forked process cannot use its parent's CUDA context"
        raise EngineError(f"device=True needs the cuda engine, but {cause}")

    def decode_batch(self, given: Any, skip_special_tokens: bool) -> pa.LargeStringArray:
        gpu, nulls = self.gpu, None
        texts = gpu.decode_in_place(given, skip_special_tokens) if gpu else None
        if texts is None:
            rows, nulls = on_host(given)
            texts = gpu.decode_if_quicker(rows, skip_special_tokens) if gpu else None
            texts = texts or self.decoder.decode_rows(rows, skip_special_tokens)
        return texts.to_arrow(pa.large_string(), nulls)

    def encode_text(self, text: str, options: EncodeOptions) -> Ids:
        try:  # checking it first would read all the text that the prefix cache is about to skip
            return self.encode_prompt(Prompt((text,), options, len(text)))
        except InputError:
            Prompt.of(text, options)  # raises again, with the position in the whole prompt
            raise

    def encode_unmeasured(self, request: Prompt | Chat) -> Ids:
        """As for `encode_text`, a chat's text is checked only once something is wrong with it."""
        try:
            return self.encode_prompt(request)
        except (InputError, EngineError):
            _ = request.nbytes  # raises again, with the name of the message
            raise

    def encode_prompt(self, request: Prompt | Chat) -> Ids:
        if (ids := self._encode_short(request)) is not None:
            return ids
        plan = self._plan(request)
        if plan.is_one_text and not request.brings_own_bos:  # so its ids need no joining
            return self.cascade.encode(Documents(cast(Any, plan.parts)), request.options).ids
        encoded = self._encode_texts(plan.parts, request.options.split_special_tokens)
        return self._assemble(request, plan, encoded)

    def encode_prompts(self, requests: Sequence[Prompt | Chat]) -> list[Ids]:
        """All their text goes to the engine in one call, or two if they differ about splitting."""
        if len(requests) == 1:
            return [self.encode_prompt(requests[0])]
        plans = list(map(self._plan, requests))
        splits = [request.options.split_special_tokens for request in requests]
        parts_by_split: dict[bool, list[Part]] = {False: [], True: []}
        for split, plan in zip(splits, plans, strict=True):
            parts_by_split[split] += plan.parts
        encoded = [self._encode_texts(parts, split) for split, parts in parts_by_split.items()]
        return [
            self._assemble(request, plan, encoded[split])
            for request, split, plan in zip(requests, splits, plans, strict=True)
        ]

    def _encode_short(self, request: Prompt | Chat) -> Ids | None:
        before, after, split, max_length, _ = request.options
        if not isinstance(request, Prompt) or len(request.parts) != 1 or max_length is not None:
            return None
        is_framed = (before, after) == (self.spec.before, self.spec.after)
        if not is_framed and (before or after):
            return None
        ids = self.prompts.encode(request.parts[0], is_framed, split)
        return None if ids is None else np.frombuffer(ids, np.int32)

    def _encode_texts(self, parts: list[Part], split: bool) -> Iterator[Ids]:
        if not (texts := [part for part in parts if isinstance(part, str)]):
            return iter(())
        return iter(
            self.cascade.encode(Documents(texts), EncodeOptions(split_special_tokens=split))
        )

    def _plan(self, request: Prompt | Chat) -> _Plan:
        masked, split = None, request.options.split_special_tokens
        if isinstance(request, Prompt):
            parts = list(request.parts)
        elif request.sanitize:
            masked = render(self.spec, request, self.sanitizer.mask(request.variables))
            parts = list(self.sanitizer.parts(masked, self.cascade.cuts, split))
        else:
            parts = [render(self.spec, request, request.variables)]
        cache, first = self._cache_for(request), parts[0] if parts else None
        if not (isinstance(first, str) and cache.wants(first) and self.cascade.cuts):
            return _Plan(parts, None, masked)
        is_long = isinstance(request, Prompt) and len(first) > MAX_GPU_CACHED_CHARACTERS
        if is_long and self.gpu and self.cascade.crossover.favours_gpu(len(first)):
            return _Plan(parts, None, masked)
        lookup = cache.look_up(first, split, self.cascade.cuts)
        return _Plan([*lookup.known, *lookup.missing, *parts[1:]], lookup, masked)

    def _assemble(self, request: Prompt | Chat, plan: _Plan, encoded: Iterator[Ids]) -> Ids:
        """`encoded` gives the ids of each part that is text."""
        pieces = [next(encoded) if isinstance(part, str) else part for part in plan.parts]
        if (lookup := plan.lookup) and self.cascade.cuts:
            new = pieces[len(lookup.path) - 1 :]
            self._cache_for(request).store(lookup, new, self.cascade.cuts)
        if plan.masked is not None:
            split = request.options.split_special_tokens
            pieces = [self.sanitizer.checked(np.concatenate(pieces), plan.masked, split)]
        return request.options.join(pieces, self.spec.before if request.brings_own_bos else ())

    def _cache_for(self, request: Prompt | Chat) -> PrefixCache:
        return self._caches["chat" if isinstance(request, Chat) else "prompt"]
