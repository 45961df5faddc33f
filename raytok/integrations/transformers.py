"""A transformers tokenizer that encodes and decodes with raytok, and does all else as before.

transformers funnels `__call__`, `encode` and `apply_chat_template` through `_encode_plus`, with
padding and truncation already resolved, and all decoding through `_decode`. Those two are replaced.
"""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any

import numpy as np
from transformers import AutoTokenizer, BatchEncoding, TokenizersBackend

from raytok.core.core import Core
from raytok.data.documents import Documents
from raytok.engines.options import EncodeOptions
from raytok.engines.probe import TEXTS
from raytok.errors import LoadError, RaytokError
from raytok.forks import lazy
from raytok.integrations.compiled import DECODING, ENCODING, Compiled
from raytok.loading import files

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
    "return_token_type_ids",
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
    adapt(tokenizer)
    return tokenizer


def adapt(tokenizer: Any) -> None:
    """In place, and with the pipeline that it has. One that `tokenizers` does not run is left."""
    if isinstance(tokenizer, TokenizersBackend) and not isinstance(tokenizer, _Adapter):
        compiled = Compiled()
        compiled.core_for(tokenizer._tokenizer, ENCODING)  # now, and not in the first request
        original: type = type(tokenizer)
        tokenizer._compiled, tokenizer.__class__ = compiled, _adapted(original)


def _restore_pipeline(tokenizer: Any, source: files.Source, options: dict[str, Any]) -> None:
    """Put the file's own pipeline in, so that calls left to transformers give the same ids."""
    hub_options = options.keys() & {"revision", "cache_dir", "token", "local_files_only"}
    found = files.find(source, **{name: options[name] for name in hub_options})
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
    tokenizer._tokenizer, tokenizer._rebuilt = original, (rebuilt.normalizer, rebuilt.pre_tokenizer)


class _Adapter(TokenizersBackend):  # type: ignore[misc]
    _tokenizer: Any
    _rebuilt: Any = None

    @property
    def all_special_tokens_extended(self) -> list[Any]:
        """transformers 5 dropped it, and benchmark clients still ask for it."""
        added = {token.content: token for token in self.added_tokens_decoder.values()}
        return [added.get(token, token) for token in self.all_special_tokens]

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank, (self._original_class,), self.__dict__

    def _add_tokens(self, *arguments: Any, **options: Any) -> Any:
        """What a new token matches depends on the pipeline. No file holds this tokenizer now, so
        it goes back to the one that transformers built."""
        backend, known = self._tokenizer, len(self.added_tokens_decoder)
        try:
            return super()._add_tokens(*arguments, **options)
        finally:
            if len(self.added_tokens_decoder) > known and self._rebuilt:
                backend.normalizer, backend.pre_tokenizer = self._rebuilt
                self._rebuilt = None
            self._compiled.forget()

    def _encode_plus(self, text: Any, text_pair: Any = None, **options: Any) -> Any:
        theirs = partial(super()._encode_plus, text, text_pair, **options)
        is_plain = (
            text_pair is None
            and (isinstance(text, str) or (isinstance(text, list | tuple) and len(text) > 0))
            and (not isinstance(text, str) or self._compiled.pays_for(text))
            and options.get("padding_strategy", "do_not_pad") == "do_not_pad"
            and options.get("truncation_strategy") != "only_second"
            and not any(value for name, value in options.items() if name not in _OUR_OPTIONS)
        )
        if not is_plain or not (core := self._compiled.core_for(self._tokenizer, ENCODING)):
            return theirs()
        has_types = self._returns("token_type_ids", options)
        if has_types and not self._compiled.has_one_type:
            return theirs()
        try:
            rows = self._encode_rows(core, text, options)
        except RaytokError:  # a pair, say, or bad input, of which callers expect their errors
            return theirs()

        fields: dict[str, Any] = {"input_ids": rows}
        if has_types:
            fields["token_type_ids"] = [[0] * len(row) for row in rows]
        if self._returns("attention_mask", options):
            fields["attention_mask"] = [[1] * len(row) for row in rows]
        if isinstance(text, str) and options.get("return_tensors") is None:
            fields = {name: values[0] for name, values in fields.items()}
        result = _Encoding(fields, tensor_type=options.get("return_tensors"), n_sequences=1)
        return result.aligned_by(theirs)

    def _returns(self, field: str, options: dict[str, Any]) -> bool:
        wanted = options.get(f"return_{field}")
        return field in self.model_input_names if wanted is None else bool(wanted)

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

    def _decode(
        self,
        token_ids: Any,
        skip_special_tokens: bool = False,
        clean_up_tokenization_spaces: bool | None = None,
        **options: Any,
    ) -> Any:
        cleans = clean_up_tokenization_spaces
        cleans = self.clean_up_tokenization_spaces if cleans is None else cleans
        if type(token_ids) is list and (core := self._compiled.core_for(self._tokenizer, DECODING)):
            with suppress(RaytokError):  # an unknown id, which transformers passes over
                text = core.decoder.decode(token_ids, bool(skip_special_tokens))
                # Whether a model's text is really cleaned up is for transformers to say.
                if not cleans or self.clean_up_tokenization(text) == text:
                    return text
        return super()._decode(
            token_ids, skip_special_tokens, clean_up_tokenization_spaces, **options
        )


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
