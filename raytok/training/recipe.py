"""How a job's rows become ids, decided once from its options and its tokenizer."""

import os
from dataclasses import dataclass, replace
from datetime import date
from typing import Any, Generic, Literal, Self, TypeVar, cast

import pyarrow as pa

from raytok.core.input_options import InputOptions
from raytok.data.rows import Side
from raytok.engines.options import EncodeOptions
from raytok.errors import SettingsError
from raytok.forks import importing
from raytok.loading.reference import Reference
from raytok.loading.spec import Spec
from raytok.loading.templates import template_text
from raytok.options import option
from raytok.training.kinds import Kind
from raytok.training.options import ExampleOptions

IDS_TYPE = pa.large_list(pa.int32())

Holds = Literal["documents", "chats"]
Given = TypeVar("Given", bound=ExampleOptions)


@dataclass(frozen=True)
class Recipe(Generic[Given]):
    options: Given
    """Its chat template is a name or the text, and never a file."""
    for_text: EncodeOptions
    for_answers: EncodeOptions | None
    """Of completions and pairs of text. None if they lack an EOS."""
    for_chats: EncodeOptions
    for_sentence_pairs: InputOptions | None
    adds_eod: bool
    """To text, besides any EOS."""
    boundaries: frozenset[int]
    """With an EOD, the added tokens that go around documents. Inside one they are text."""
    holds: Holds | None = None
    """What the column's strings are, once the job has seen its first rows. Until then, and where
    no string can be a document, each is read as a chat if it is a chat's JSON."""

    @classmethod
    def of(cls, spec: Spec, reference: Reference, options: Given, side: Side = "right") -> Self:
        _ = options.sources  # refuses a broken text template
        if options.chat_template is not None:
            options = replace(options, chat_template=_template(spec, options.chat_template))
        if options.date is None and _writes_the_date(spec, options):
            options = replace(options, date=date.today().isoformat())
        eod = _eod_ids(options.append_eod, reference)
        length = options.max_length if options.overlong == "truncate" else None
        adds, splits = options.add_special_tokens, options.split_special_tokens
        for_answers: EncodeOptions | None = None
        for_text = EncodeOptions.of(spec, adds, splits, length, side, ends=eod)
        if not adds or spec.after or spec.overrides[1] is False or options.takes_text:
            for_answers = for_text
        elif ends := (*[spec.eos_id] * (spec.eos_id is not None), *eod):
            for_answers = EncodeOptions.of(spec, adds, splits, length, side, ends=cast(Any, ends))
        # A template adds its own special tokens, and those are never split.
        for_chats = EncodeOptions.of(spec, False, False, length, side, ends=eod)
        adds_eod = for_text.after != EncodeOptions.of(spec, adds).after
        for_pairs = (
            InputOptions.of(spec, True, adds, splits, length, side) if options.pair_column else None
        )
        added = frozenset(token["id"] for token in reference.layout["added_tokens"])
        boundaries = added.intersection(for_text.before + for_text.after if eod else ())
        return cls(options, for_text, for_answers, for_chats, for_pairs, adds_eod, boundaries)

    def for_kind(self, kind: Kind) -> EncodeOptions:
        if kind in (Kind.CHAT, Kind.CHAT_PAIR):
            return self.for_chats
        if kind in (Kind.TEXT, Kind.SENTENCE_PAIR):
            return self.for_text
        if self.for_answers is None:
            raise SettingsError(
                "an answer must end with EOS, and the tokenizer's files name none; give the token "
                f"with {option('append_eod', ...)}, or go without one with "
                f"{option('add_eos', False)}"
            )
        return self.for_answers

    @property
    def fields(self) -> list[pa.Field]:
        return [pa.field(name, IDS_TYPE) for name in self.options.id_columns]


def _template(spec: Spec, given: str | os.PathLike[str]) -> str:
    with importing:  # Jinja is slow to import
        from raytok.chat.jinja.environment import compile_template
    if os.fspath(given) in spec.chat_templates:
        return os.fspath(given)
    text = template_text(given, {})
    compile_template(text, option("chat_template"))
    return text


def _writes_the_date(spec: Spec, options: ExampleOptions) -> bool:
    """A job gives all of its rows one date, even if it runs past midnight."""
    sources = [options.chat_template or "", *spec.chat_templates.values()]
    return any("strftime_now" in source for source in sources)


def _eod_ids(token: str | None, reference: Reference) -> tuple[int, ...]:
    if token is None:
        return ()
    if (token_id := reference.token_id(token)) is None:
        special = [t["content"] for t in reference.layout["added_tokens"] if t["special"]]
        raise SettingsError(
            f"{option('append_eod')} is {token!r}, which is not a token of {reference.name}; "
            f"its special tokens begin {' '.join(special[:6])}"
        )
    return (token_id,)
