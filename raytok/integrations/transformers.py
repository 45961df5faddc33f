"""A transformers tokenizer that encodes with raytok, and does everything else as before.

transformers funnels `__call__`, `encode` and `apply_chat_template` through `_encode_plus`, with
padding and truncation already resolved. That one method is replaced.
"""

import logging
import threading
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
from transformers import AutoTokenizer, BatchEncoding, TokenizersBackend

from raytok.data.documents import Documents
from raytok.engines.options import EncodeOptions
from raytok.engines.probe import TEXTS
from raytok.errors import LoadError, RaytokError
from raytok.forks import lazy, renew_now_and_after_forks
from raytok.frontend.core import Core
from raytok.loading import files
from raytok.loading.spec import load
from raytok.settings import Settings

__all__ = ["from_pretrained"]

logger = logging.getLogger("raytok")

_PIPELINE_OPTIONS = {
    *("add_bos_token", "add_eos_token", "add_prefix_space", "do_lower_case"),
    *("fix_mistral_regex", "legacy", "tokenizer_file"),
}
# Any other option that is set, such as `return_offsets_mapping`, leaves the call to transformers.
_OUR_OPTIONS = {
    *("add_special_tokens", "split_special_tokens", "max_length", "truncation_strategy"),
    *("padding_strategy", "padding_side", "return_attention_mask", "return_tensors", "verbose"),
}


def from_pretrained(source: files.Source, **options: Any) -> Any:
    """`AutoTokenizer.from_pretrained`, for a tokenizer of the same class that encodes faster.

    Its ids are those of `tokenizer.json`, even where transformers would rebuild the pipeline,
    unless one of the `options`, such as `add_prefix_space`, asks for that.

    >>> tokenizer = from_pretrained("openai-community/gpt2")
    >>> tokenizer("Hello, world")["input_ids"], tokenizer.eos_token
    ([15496, 11, 995], '<|endoftext|>')
    """
    tokenizer = AutoTokenizer.from_pretrained(source, **options)
    if not isinstance(tokenizer, TokenizersBackend):
        raise LoadError(
            f"{source}: transformers runs {type(tokenizer).__name__} without the tokenizers "
            "library, so raytok cannot stand in for it; use AutoTokenizer"
        )
    if not options.keys() & _PIPELINE_OPTIONS:
        _restore_pipeline(tokenizer, source, options)
    original: type = type(tokenizer)
    tokenizer.__class__ = _adapted(original)
    tokenizer._compiled = _Compiled()
    tokenizer._compiled.core_for(tokenizer._tokenizer)  # now, and not in the first request
    return tokenizer


def _restore_pipeline(tokenizer: Any, source: files.Source, options: dict[str, Any]) -> None:
    """Put the file's own pipeline in, so that calls left to transformers give the same ids."""
    found = files.find(source, *map(options.get, ("revision", "cache_dir", "token")))
    try:
        text = found.text("/".join(filter(None, [options.get("subfolder"), files.TOKENIZER_FILE])))
    except LoadError:
        text = None
    if text is None:  # transformers has converted it from another format
        return
    rebuilt = tokenizer._tokenizer
    original = type(rebuilt).from_str(text)
    for backend in (original, rebuilt):
        backend.no_truncation()
        backend.no_padding()
    listed = {token.content for token in original.get_added_tokens_decoder().values()}
    for token_id, token in sorted(rebuilt.get_added_tokens_decoder().items()):
        if token.content not in listed:  # from the config, or from `options`
            original.add_tokens([token])
        if original.token_to_id(token.content) != token_id:
            raise LoadError(f"{source}: its files disagree about the id of {token.content!r}")
    if any(original.encode(probe).ids != rebuilt.encode(probe).ids for probe in TEXTS):
        logger.warning(f"{source}: raytok follows tokenizer.json; AutoTokenizer gives other ids")
    tokenizer._tokenizer = original


class _Compiled:
    """raytok's engines for one backend, made again when that changes.

    A shallow copy of a tokenizer shares this, as it shares the backend. A deep copy starts with
    the same engines. A pickle has none until it is used.
    """

    def __init__(self, state: tuple[object, Core | None] = (None, None)) -> None:
        self.state = state
        renew_now_and_after_forks(self)

    def renew(self) -> None:
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Compiled, ()

    def __deepcopy__(self, _: object) -> "_Compiled":
        return _Compiled(self.state)

    def core_for(self, backend: Any) -> Core | None:
        """None if raytok would only run `tokenizers` itself."""
        stages = backend.normalizer, backend.pre_tokenizer, backend.post_processor
        try:
            outline = [None if stage is None else stage.__getstate__() for stage in stages]
        except Exception:  # a stage written in Python cannot be serialised
            return None
        with self._lock:
            if self.state[0] != outline:
                self.state = outline, _compile(backend)
            return self.state[1]


def _compile(backend: Any) -> Core | None:
    settings = Settings()
    spec, reference = load(
        files.in_memory("the transformers tokenizer", backend.to_str()), settings
    )
    core = Core.without_cuda(spec, settings, reference)  # the card belongs to the model
    core.warm_up()
    return core if core.engine.kind == "cpu" else None


class _Adapter(TokenizersBackend):  # type: ignore[misc]
    @property
    def all_special_tokens_extended(self) -> list[Any]:
        """transformers 5 dropped it, and benchmark clients still ask for it."""
        added = {token.content: token for token in self.added_tokens_decoder.values()}
        return [added.get(token, token) for token in self.all_special_tokens]

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank, (self._original_class,), self.__dict__

    def _add_tokens(self, *arguments: Any, **options: Any) -> Any:
        try:
            return super()._add_tokens(*arguments, **options)
        finally:
            self._compiled.state = None, None

    def _encode_plus(self, text: Any, text_pair: Any = None, **options: Any) -> Any:
        theirs = partial(super()._encode_plus, text, text_pair, **options)
        is_plain = (
            text_pair is None
            and (isinstance(text, str) or (isinstance(text, list | tuple) and len(text) > 0))
            and options.get("padding_strategy", "do_not_pad") == "do_not_pad"
            and options.get("truncation_strategy") != "only_second"
            and "token_type_ids" not in self.model_input_names
            and not any(value for name, value in options.items() if name not in _OUR_OPTIONS)
        )
        if not is_plain or not (core := self._compiled.core_for(self._tokenizer)):
            return theirs()
        try:
            rows = self._encode_rows(core, text, options)
        except RaytokError:  # a pair, say, or bad input, of which callers expect their errors
            return theirs()

        fields: dict[str, Any] = {"input_ids": rows}
        wants_mask = options.get("return_attention_mask")
        if "attention_mask" in self.model_input_names if wants_mask is None else wants_mask:
            fields["attention_mask"] = [[1] * len(row) for row in rows]
        if isinstance(text, str) and options.get("return_tensors") is None:
            fields = {name: values[0] for name, values in fields.items()}
        result = _Encoding(fields, tensor_type=options.get("return_tensors"), n_sequences=1)
        return result.aligned_by(theirs)

    def _encode_rows(self, core: Core, text: Any, options: dict[str, Any]) -> list[list[int]]:
        truncates = options.get("truncation_strategy", "do_not_truncate") != "do_not_truncate"
        split = options.get("split_special_tokens")
        encoding = EncodeOptions.of(
            core.spec,
            options.get("add_special_tokens", True),
            self.split_special_tokens if split is None else split,
            options.get("max_length") if truncates else None,
            self.truncation_side,
        )
        if isinstance(text, str):  # through the prefix cache
            return [core.encode_text(text, encoding).tolist()]
        return list(map(np.ndarray.tolist, core.encode_documents(Documents.of(text), encoding)))


class _Encoding(BatchEncoding):  # type: ignore[misc]
    """`word_ids`, `char_to_token` and the like need an alignment, which is made when asked for."""

    def aligned_by(self, encode: Callable[[], Any]) -> "_Encoding":
        self._encode = encode
        del self._encodings
        return self

    @lazy
    def _encodings(self) -> Any:
        return self._encode().encodings


@cache
def _adapted(original: type) -> type:
    """`_Adapter` comes last, under any `_encode_plus` of the model's own class. The name stays,
    because `save_pretrained` writes it."""
    bases = (_Adapter,) if original is TokenizersBackend else (original, _Adapter)
    return type(original.__name__, bases, {"_original_class": original})


def _blank(original: type) -> Any:
    return object.__new__(_adapted(original))
