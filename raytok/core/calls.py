"""Calls that are checked where they are made, and then run in this process or on a worker."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import pyarrow as pa

from raytok.core.core import Core
from raytok.core.input_options import InputOptions, Padding
from raytok.core.inputs import Column, Inputs
from raytok.data.documents import Documents
from raytok.data.rows import Rows, Side
from raytok.errors import InputError
from raytok.loading.spec import Spec

Result = TypeVar("Result")


@dataclass(frozen=True)
class Call(Generic[Result]):
    function: Callable[[Core, list[Documents], Any], Result]
    texts: list[Documents]
    options: Any

    @property
    def nbytes(self) -> int:
        return sum(batch.nbytes for batch in self.texts)

    def __call__(self, core: Core) -> Result:
        return self.function(core, self.texts, self.options)


def read_texts(texts: Any, pairs: Any) -> list[Documents]:
    batches = [Documents.of(texts), *([] if pairs is None else [Documents.of(pairs)])]
    if len(batches[0]) != len(batches[-1]):
        raise InputError(f"there are {len(batches[0])} texts, but {len(batches[1])} pairs")
    return batches


def pairs_call(spec: Spec, texts: Any, pairs: Any, *options: Any) -> Call[pa.LargeListArray]:
    checked = InputOptions.of(spec, True, *options)
    return Call(_encode_pairs, read_texts(texts, pairs), checked)


def _encode_pairs(core: Core, texts: list[Documents], options: InputOptions) -> pa.LargeListArray:
    return Inputs(core, texts, options).ids().to_arrow()


def typed_pairs_call(spec: Spec, texts: Any, pairs: Any, *options: Any) -> Call[tuple[Rows, Rows]]:
    """For their ids and their type ids."""
    return Call(_encode_typed, read_texts(texts, pairs), InputOptions.of(spec, True, *options))


def _encode_typed(core: Core, texts: list[Documents], options: InputOptions) -> tuple[Rows, Rows]:
    inputs = Inputs(core, texts, options)
    return inputs.ids(), inputs.type_ids()


def padded_call(
    spec: Spec,
    texts: Any,
    pairs: Any,
    max_length: int | None,
    truncation: str,
    padding: str,
    pad_to_multiple_of: int | None,
    padding_side: Side | None,
    stride: int | None,
    offsets: bool,
    add_special_tokens: bool,
    split_special_tokens: bool,
    truncation_side: Side,
) -> Call[dict[str, Column]]:
    options = InputOptions.of(
        spec, pairs is not None, add_special_tokens, split_special_tokens, max_length,
        truncation_side, truncation, stride,
    )  # fmt: skip
    pad = Padding.of(spec, padding, max_length, pad_to_multiple_of, padding_side)
    options = options._replace(padding=pad, offsets=bool(offsets))
    return Call(_encode_padded, read_texts(texts, pairs), options)


def _encode_padded(core: Core, texts: list[Documents], options: InputOptions) -> dict[str, Column]:
    inputs = Inputs(core, texts, options)
    if options.truncation is None:
        _refuse_overlong(inputs, core.spec)
    names = ["input_ids", "attention_mask", "token_type_ids", *["offset_mapping"] * options.offsets]
    batch = {name: inputs.as_matrix(getattr(inputs, name)()) for name in names}
    if options.truncation and options.truncation.stride is not None:
        batch["overflow_to_sample_mapping"] = inputs.items
    return batch


def _refuse_overlong(inputs: Inputs, spec: Spec) -> None:
    """A model has no positions for the ids past its length, and fails or reads nonsense."""
    limit = spec.model_max_length
    if limit and inputs.lengths.max(initial=0) > limit:
        row = int((inputs.lengths > limit).argmax())
        raise InputError(
            f"item {row} has {inputs.lengths[row]} ids, and {spec.name} takes {limit}; pass "
            f"max_length={limit} to cut it, with a stride to keep all of it"
        )
