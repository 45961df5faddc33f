"""How texts or pairs become a model's inputs: a caller's options, checked."""

from collections.abc import Collection
from typing import Any, NamedTuple, Self

import numpy as np

from raytok.core.windows import STRATEGIES, Truncation
from raytok.data.rows import Side
from raytok.errors import SettingsError
from raytok.loading.post_processor import FIRST, Slot, Template
from raytok.loading.spec import Spec

SIDES = ("left", "right")


class Padding(NamedTuple):
    id: int
    side: Side
    length: int | None = None
    """None for the longest row's."""
    multiple: int | None = None
    type_id: int = 0

    @classmethod
    def of(
        cls, spec: Spec, kind: str, max_length: int | None, multiple: int | None, side: Side | None
    ) -> Self:
        _check_choice("padding", kind, ("longest", "max_length"))
        _check_choice("padding_side", side, (*SIDES, None))
        if multiple is not None:
            check_count("pad_to_multiple_of", multiple, 1)
        if kind == "max_length" and max_length is None:
            raise SettingsError("padding='max_length' needs a max_length")
        if spec.pad_id is None:
            raise SettingsError(
                f"{spec.name} has no pad token; load it with one as pad_token, "
                "or use encode_batch, which does not pad"
            )
        length = max_length if kind == "max_length" else None
        return cls(spec.pad_id, side or spec.padding_side, length, multiple)


class InputOptions(NamedTuple):
    template: Template
    split_special_tokens: bool = False
    truncation: Truncation | None = None
    padding: Padding | None = None
    offsets: bool = False

    @classmethod
    def of(
        cls,
        spec: Spec,
        is_pair: bool,
        add_special_tokens: bool = True,
        split_special_tokens: bool = False,
        max_length: int | None = None,
        truncation_side: Side = "right",
        strategy: str = "longest_first",
        stride: int | None = None,
    ) -> Self:
        template, truncation = _template(spec, is_pair, bool(add_special_tokens)), None
        _check_choice("truncation", strategy, STRATEGIES)
        _check_choice("truncation_side", truncation_side, SIDES)
        if strategy == "only_second" and not is_pair:
            raise SettingsError("truncation='only_second' needs pairs")
        if max_length is not None:
            special = sum(slot.id >= 0 for slot in template)
            check_count("max_length", max_length, special, ", the number of special tokens")
            truncation = Truncation(int(max_length) - special, strategy, truncation_side, stride)
        if stride is not None:
            if truncation is None:
                raise SettingsError("a stride needs a max_length")
            check_overlap("stride", stride, truncation.room)
        return cls(template, bool(split_special_tokens), truncation)


def _template(spec: Spec, is_pair: bool, adds_special: bool) -> Template:
    templates = spec.post_processor.templates
    framed = [*spec.before, FIRST, *spec.after]
    if adds_special and framed != [slot.id for slot in templates[1, True]]:
        if is_pair:
            raise SettingsError(
                "a pair gets its special tokens from the post-processor's template; "
                "load the tokenizer without add_bos and add_eos"
            )
        own = {slot.id: slot for slot in templates[1, True]}
        return tuple(own.get(token_id, Slot(token_id)) for token_id in framed)
    if (template := templates.get((1 + is_pair, adds_special))) is None:
        raise SettingsError(f"the post-processor of {spec.name} has no template for a pair")
    return template


def check_overlap(name: str, value: Any, room: int) -> None:
    check_count(name, value, 0)
    if value >= room:
        raise SettingsError(
            f"{name} is {value}; it must be less than {room}, "
            "which is what max_length leaves beside the special tokens"
        )


def check_count(name: str, value: Any, least: int, reason: str = "") -> None:
    if not (np.issubdtype(type(value), np.integer) and least <= value < 1 << 31):
        raise SettingsError(
            f"{name} is {value!r}; expected a whole number of at least {least}{reason}"
        )


def _check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise SettingsError(f"{name} is {value!r}; expected {' or '.join(map(repr, choices))}")
