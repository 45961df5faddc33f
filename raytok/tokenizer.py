"""The tokenizer in this process. A pool's worker is this class behind an actor."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from raytok.documents import Documents
from raytok.engines.cascade import Cascade
from raytok.engines.cuda.engine import CudaEngine, DeviceRows
from raytok.engines.engine import Options
from raytok.engines.selection import candidates, start_engines
from raytok.errors import EngineError, SettingsError
from raytok.settings import Settings
from raytok.spec import files
from raytok.spec.reference import Reference
from raytok.spec.spec import Override, Spec, load
from raytok.tokens import Rows, Side, TokenIds, as_ids


@dataclass(frozen=True)
class Request:
    """A call's arguments, checked and resolved against the tokenizer."""

    options: Options
    max_length: int | None = None
    truncation_side: Side = "right"

    @classmethod
    def of(
        cls,
        spec: Spec,
        add_special_tokens: bool = True,
        split_special_tokens: bool = False,
        max_length: int | None = None,
        truncation_side: Side = "right",
    ) -> Request:
        before, after = (spec.before, spec.after) if add_special_tokens else ((), ())
        least = len(before) + len(after)
        if max_length is not None and not (
            np.issubdtype(type(max_length), np.integer) and max_length >= least
        ):
            raise SettingsError(
                f"max_length is {max_length!r}; expected None or a whole number of at least "
                f"{least}, the number of special tokens"
            )
        if truncation_side not in ("left", "right"):
            raise SettingsError(f"truncation_side is {truncation_side!r}; expected left or right")
        return cls(Options(before, after, bool(split_special_tokens)), max_length, truncation_side)

    def finish(self, rows: Rows) -> Rows:
        """Truncate rows that have no special tokens yet, and add those."""
        before, after = self.options.before, self.options.after
        if self.max_length is not None:
            rows = rows.truncate(self.max_length - len(before) - len(after), self.truncation_side)
        return rows.frame(before, after)


class Tokenizer:
    """Encodes in this process, with exactly the ids of Hugging Face `tokenizers`.

    One object may be used from many threads.

    >>> tokenizer = Tokenizer.load("openai-community/gpt2")
    >>> tokenizer.encode("Hello, world")
    TokenIds([15496, 11, 995])
    """

    def __init__(
        self,
        spec: Spec,
        reference: Reference,
        settings: Settings,
        kinds: tuple[str, ...],
        required: str = "",
    ) -> None:
        """Use `Tokenizer.load`."""
        self._spec = spec
        self._reference = reference
        engines, self._refusals = start_engines(spec, reference, settings, kinds, required)
        self._cascade = Cascade(engines, reference)

    @classmethod
    def load(
        cls,
        source: files.Source,
        engine: str = "auto",
        *,
        add_bos: Override = None,
        add_eos: Override = None,
        revision: str | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        token: str | bool | None = None,
        settings: Settings | None = None,
    ) -> Tokenizer:
        """Load from a hub id, a folder or a `tokenizer.json`.

        `engine="auto"` takes the fastest engine that passes its probe; `"cuda"`, `"cpu"` or
        `"reference"` takes that one or raises. BOS and EOS follow the file's post-processor,
        unless `add_bos` or `add_eos` is True, False, or `"config"` to follow
        `tokenizer_config.json`. `revision`, `cache_dir` and `token` go to the hub client.
        """
        settings, kinds = settings or Settings(), candidates(engine)
        found = files.find(source, revision=revision, cache_dir=cache_dir, token=token)
        return cls(*load(found, add_bos, add_eos), settings, kinds, required=engine)

    @property
    def engine(self) -> str:
        """The engine that serves: `"cuda"`, `"cuda-emulated"`, `"cpu"` or `"reference"`."""
        return self._cascade.engines[0].name

    def encode(
        self,
        prompt: str,
        *,
        add_special_tokens: bool = True,
        split_special_tokens: bool = False,
        max_length: int | None = None,
        truncation_side: Side = "right",
    ) -> TokenIds:
        """The ids of one prompt.

        `split_special_tokens` encodes the text of special tokens as ordinary text. `max_length`
        drops ids from `truncation_side`, and keeps the special tokens that were added.
        """
        request = Request.of(
            self._spec, add_special_tokens, split_special_tokens, max_length, truncation_side
        )
        return TokenIds(self._encode(Documents.one(prompt), request).ids)

    def encode_batch(
        self,
        texts: Any,
        *,
        add_special_tokens: bool = True,
        split_special_tokens: bool = False,
        max_length: int | None = None,
        truncation_side: Side = "right",
        device: bool = False,
    ) -> pa.LargeListArray | DeviceRows:
        """The ids of a list of strings or an Arrow string array, as `large_list<int32>`.

        With `device=True` the result is a pair `(ids, offsets)` of CuPy arrays on the GPU.

        >>> Tokenizer.load("openai-community/gpt2").encode_batch(["Hi there", ""]).to_pylist()
        [[17250, 612], []]
        """
        request = Request.of(
            self._spec, add_special_tokens, split_special_tokens, max_length, truncation_side
        )
        encode = self._encode_to_device if device else self._encode
        rows = encode(Documents.of(texts), request)
        return rows.to_arrow() if isinstance(rows, Rows) else rows

    def decode(self, ids: Any, skip_special_tokens: bool = False) -> str:
        """The text of a sequence of ids. An id outside the vocabulary is an error."""
        return self._reference.decode(as_ids(ids), skip_special_tokens)

    def metrics(self) -> dict[str, Any]:
        """`"bytes"`: input bytes finished by each engine. `"fallbacks"`: calls, by reason."""
        return self._cascade.metrics()

    def __repr__(self) -> str:
        return f"Tokenizer({self._spec.name!r}, engine={self.engine!r})"

    def _encode(self, documents: Documents, request: Request) -> Rows:
        if request.max_length is None:
            return self._cascade.encode(documents, request.options)
        return request.finish(self._cascade.encode(documents, request.options.unframed))

    def _encode_to_device(self, documents: Documents, request: Request) -> DeviceRows:
        engine = self._cascade.engines[0]
        if not isinstance(engine, CudaEngine):
            cause = self._refusals.get("cuda", f"engine={self.engine!r} was asked for")
            raise EngineError(f"device=True needs the cuda engine, but {cause}")
        if request.max_length is not None:
            return engine.upload(self._encode(documents, request))
        rows, finished_bytes = engine.encode_to_device(
            documents, request.options, lambda rest: self._encode(rest, request)
        )
        self._cascade.count(engine, finished_bytes)
        return rows
