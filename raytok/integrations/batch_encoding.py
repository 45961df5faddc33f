"""Answers transformers' `_encode_plus` with raytok, as a `BatchEncoding`."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
from transformers import BatchEncoding

from raytok.core.calls import read_texts
from raytok.core.core import Core
from raytok.core.input_options import InputOptions, Padding
from raytok.core.inputs import NOTHING, Column, Inputs
from raytok.data.documents import Documents
from raytok.engines.options import EncodeOptions
from raytok.errors import InputError
from raytok.forks import lazy
from raytok.loading.reference import flatten

_FIELDS = {
    "return_token_type_ids": "token_type_ids",
    "return_attention_mask": "attention_mask",
    "return_special_tokens_mask": "special_tokens_mask",
    "return_offsets_mapping": "offset_mapping",
}
OUR_OPTIONS = {
    *("add_special_tokens", "split_special_tokens", "max_length", "truncation_strategy", "stride"),
    *("padding_strategy", "padding_side", "pad_to_multiple_of", "return_tensors", "verbose"),
    *("return_overflowing_tokens", "return_length", *_FIELDS),
}
"""Any other that is set, such as `is_split_into_words`, leaves the call to transformers."""


class Encoding(BatchEncoding):  # type: ignore[misc]
    """What needs more than its fields is made when it is asked for."""

    is_fast = True
    _inputs: Inputs | None = None
    _knows_sequences = False
    longest = 0

    def aligned_by(self, encode: Callable[[], Any]) -> "Encoding":
        self._encode = encode
        del self._encodings
        return self

    @lazy
    def _encodings(self) -> Any:
        return self._encode().encodings

    def word_ids(self, batch_index: int = 0) -> Any:
        return self._words[batch_index][:] if self._inputs else super().word_ids(batch_index)

    def sequence_ids(self, batch_index: int = 0) -> Any:
        if not self._knows_sequences:
            return super().sequence_ids(batch_index)
        return self._sequences[batch_index][:]

    @lazy
    def _words(self) -> list[list[int | None]]:
        return self._with_nones(Inputs.word_ids)

    @lazy
    def _sequences(self) -> list[list[int | None]]:
        return self._with_nones(Inputs.sequence_ids)

    def _with_nones(self, make: Callable[[Inputs], Column]) -> list[list[int | None]]:
        assert self._inputs
        column = make(self._inputs)
        return _lists(np.where(column == NOTHING, np.array(None), column), self._inputs)


def encode(core: Core, tokenizer: Any, text: Any, pair: Any, given: dict[str, Any]) -> Encoding:
    """Raises one of raytok's errors for anything that it cannot do."""
    names = [
        name
        for key, name in _FIELDS.items()
        if given.get(key) or (given.get(key) is None and name in _usual(tokenizer))
    ]
    is_one, tensors = isinstance(text, str), given.get("return_tensors")
    texts = _texts(text, pair)
    options = _options(core, tokenizer, len(texts) == 2, given)
    has_windows, inputs = bool(given.get("return_overflowing_tokens")), None
    fields: dict[str, Any]
    if is_one and (fields := _plain(core, texts, options, names, given)):
        lengths = [len(fields["input_ids"][0])]
    else:
        inputs = Inputs(core, texts, options._replace(offsets="offset_mapping" in names))
        lengths = np.diff(inputs.bounds).tolist()
        is_matrix = tensors and 0 < min(lengths) == max(lengths)
        columns = {name: getattr(inputs, name)() for name in ("input_ids", *names)}
        fields = {
            name: inputs.as_matrix(column) if is_matrix else _lists(column, inputs)
            for name, column in columns.items()
        }
    if is_one and not (tensors or has_windows):
        fields = {name: rows[0] for name, rows in fields.items()}
    if given.get("return_length"):
        fields["length"] = lengths
    if has_windows and inputs:
        fields["overflow_to_sample_mapping"] = inputs.items.tolist()
    result = Encoding(fields, tensor_type=tensors, n_sequences=len(texts))
    result._inputs, result.longest = inputs, max(lengths)
    result._knows_sequences = bool(inputs) and _marks_sequences(core, given)
    return result


def _usual(tokenizer: Any) -> set[str]:
    return {"token_type_ids", "attention_mask"}.intersection(tokenizer.model_input_names)


def _texts(text: Any, pair: Any) -> list[Documents]:
    if isinstance(text, str):
        return [Documents([text]), *[Documents([pair])] * bool(pair)]
    if not (isinstance(text, list | tuple) and text and isinstance(pair, list | tuple | None)):
        raise InputError("it is no batch")
    if pair is None and all(isinstance(item, list | tuple) and len(item) == 2 for item in text):
        text, pair = zip(*text, strict=True)
    return read_texts(text, pair)


def _options(core: Core, tokenizer: Any, is_pair: bool, given: dict[str, Any]) -> InputOptions:
    strategy, split = (
        given.get("truncation_strategy", "do_not_truncate"),
        given.get("split_special_tokens"),
    )
    cuts, length = strategy != "do_not_truncate", given.get("max_length")
    options = InputOptions.of(
        core.spec,
        is_pair,
        given.get("add_special_tokens", True),
        tokenizer.split_special_tokens if split is None else split,
        length if cuts else None,
        tokenizer.truncation_side,
        strategy if cuts else "longest_first",
        given.get("stride", 0) if cuts and given.get("return_overflowing_tokens") else None,
    )
    if (kind := given.get("padding_strategy", "do_not_pad")) == "do_not_pad":
        return options
    if (side := given.get("padding_side") or tokenizer.padding_side) not in ("left", "right"):
        raise InputError("the padding has no side")
    padding = Padding(
        tokenizer.pad_token_id,
        side,
        length if kind == "max_length" else None,
        given.get("pad_to_multiple_of"),
        tokenizer.pad_token_type_id,
    )
    return options._replace(padding=padding)


def _plain(
    core: Core, texts: list[Documents], options: InputOptions, names: list[str], given: Any
) -> dict[str, Any]:
    """A model server's call for one prompt, through the prefix cache. Nothing for any other."""
    constants = {"attention_mask": 1}
    if not any(slot.type_id for slot in options.template):
        constants["token_type_ids"] = 0
    needs_more = texts[1:] or options.padding or given.get("return_overflowing_tokens")
    if needs_more or not constants.keys() >= {*names}:
        return {}
    cut, adds = options.truncation, given.get("add_special_tokens", True)
    length = (given["max_length"], cut.side) if cut else ()
    encoding = EncodeOptions.of(core.spec, adds, options.split_special_tokens, *length)
    ids = core.encode_text(texts[0].strings[0], encoding).tolist()
    return {"input_ids": [ids]} | {name: [[constants[name]] * len(ids)] for name in names}


def _marks_sequences(core: Core, given: dict[str, Any]) -> bool:
    """Without a template, the reference counts padding and later windows to the first text."""
    kinds = [part["type"] for part in flatten(core.reference.layout["post_processor"])]
    adds = given.get("add_special_tokens", True)
    return bool(adds) and kinds[-1:] not in ([], ["ByteLevel"])


def _lists(column: Any, inputs: Inputs) -> list[Any]:
    values = column.tolist() if column.ndim == 1 else list(zip(*column.T.tolist(), strict=True))
    return [values[start:stop] for start, stop in pairwise(inputs.bounds.tolist())]
