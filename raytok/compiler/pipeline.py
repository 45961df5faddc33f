"""Restates what a BPE tokenizer does before its merges, in four kinds of step.

The text is never respelled. Where the reference would turn each space into `▁`, later steps get
`space="▁"` and take the two for one character. A *segment* is the text between two ends that
earlier steps have found.
"""

from dataclasses import dataclass, replace
from typing import Any, Literal

from raytok.compiler import regex, unicode
from raytok.errors import EngineError
from raytok.spec.byte_level import BYTE_LEVEL_REGEX
from raytok.spec.reference import Reference


@dataclass(frozen=True)
class AddedToken:
    content: str
    id: int
    special: bool
    lstrip: bool
    rstrip: bool
    single_word: bool


@dataclass(frozen=True)
class FindAdded:
    """Take added tokens out of the text: the leftmost, and of those the longest."""

    tokens: tuple[AddedToken, ...]
    space: str


@dataclass(frozen=True)
class Normalize:
    form: Literal["NFC", "NFKC"]


@dataclass(frozen=True)
class Prefix:
    """Put a space before each segment, or before those that lack one, or only the first such."""

    segments: Literal["all", "bare", "first bare"]
    space: str


@dataclass(frozen=True)
class Split:
    pattern: regex.Node
    space: str
    cut_before: bool = True
    cut_after: bool = True
    drop: Literal["nothing", "matches", "gaps"] = "nothing"
    bytewise: bool = False
    """It comes after `ByteLevel`, so it sees one printable character for each byte."""


Step = FindAdded | Normalize | Prefix | Split


@dataclass(frozen=True)
class Pipeline:
    steps: tuple[Step, ...]
    byte_level: bool
    """Whether merges start from bytes. If not, they start from characters."""
    space: str
    """How the model spells a space, if it works on characters."""

    @property
    def prefix(self) -> Prefix | None:
        return next((step for step in self.steps if isinstance(step, Prefix)), None)


def describe(reference: Reference) -> Pipeline:
    """The tokenizer's pipeline, or an `EngineError` that names the part that does not fit."""
    reference.check_plain_bpe()
    layout = reference.layout
    builder = _Builder()
    builder.find_added([token for token in layout["added_tokens"] if not token["normalized"]])
    builder.normalize(flatten(layout["normalizer"]))
    builder.find_added(
        [
            token | {"content": reference.normalize(token["content"])}
            for token in layout["added_tokens"]
            if token["normalized"]
        ]
    )
    for pre_tokenizer in flatten(layout["pre_tokenizer"]):
        builder.pre_tokenize(pre_tokenizer)
    if sum(isinstance(step, Prefix) for step in builder.steps) > 1:
        raise EngineError("it adds a prefix twice")
    if builder.byte_level and builder.space != " ":
        raise EngineError("it replaces spaces and is also byte-level")
    return Pipeline(tuple(builder.steps), builder.byte_level, builder.space)


def flatten(component: dict[str, Any] | None) -> list[dict[str, Any]]:
    """The normalizers, pre-tokenizers or decoders of a layout, without their `Sequence`s."""
    if component is None or component["type"] != "Sequence":
        return [component] if component else []
    parts = next(value for value in component.values() if isinstance(value, list))
    return [leaf for part in parts for leaf in flatten(part)]


class _Builder:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.space = " "
        self.byte_level = False

    def find_added(self, entries: list[dict[str, Any]]) -> None:
        fields = AddedToken.__dataclass_fields__
        tokens = tuple(AddedToken(**{name: entry[name] for name in fields}) for entry in entries)
        contents = {token.content for token in tokens}
        if "" in contents or len(contents) < len(tokens):
            raise EngineError("its normalizer erases an added token, or makes two alike")
        blank_lstrip = any(token.lstrip and not token.content.strip() for token in tokens)
        if blank_lstrip and any(token.rstrip for token in tokens):
            raise EngineError("one added token can strip another away")
        if tokens:
            self.steps.append(FindAdded(tokens, self.space))

    def normalize(self, normalizers: list[dict[str, Any]]) -> None:
        prefixes = []
        for normalizer in normalizers:
            match normalizer:
                case {"type": "NFC" | "NFKC" as form}:
                    self.steps.append(Normalize(form))
                case {"type": "Prepend", "prepend": "▁"}:
                    prefixes.append(Prefix("all", "▁"))
                case {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
                    self.space = "▁"
                case _:
                    raise EngineError(f"its normalizer {normalizer!s:.100} is not supported")
        if prefixes and self.space != "▁":
            raise EngineError("it prepends ▁ but keeps its spaces")
        self.steps += prefixes

    def pre_tokenize(self, component: dict[str, Any]) -> None:
        match component:
            case {"type": "Split", "pattern": {"String": " "}, "invert": False} if (
                self.space != " "
            ):
                pass  # no space is left to split at
            case {"type": "Split", "pattern": {"String": text}} if text:
                self.split(regex.literal(text), component["behavior"], component["invert"])
            case {"type": "Split", "pattern": {"Regex": pattern}}:
                self.split(regex.parse(pattern), component["behavior"], component["invert"])
            case {"type": "Digits", "individual_digits": individual}:
                self.split(regex.Atom(unicode.DIGIT), "Isolated" if individual else "Contiguous")
            case {"type": "Punctuation", "behavior": behavior}:
                self.split(regex.Atom(unicode.PUNCTUATION), behavior)
            case {"type": "WhitespaceSplit"}:
                self.split(regex.parse(r"\s+"), "Removed")
            case {"type": "Whitespace"}:
                kinds = unicode.WORD, unicode.NOT_WORD
                runs = tuple(regex.Repeat(regex.Atom(kind), 1, None) for kind in kinds)
                self.split(regex.Choice(runs), "Removed", invert=True)
            case {"type": "ByteLevel"} if not self.byte_level:
                if component["add_prefix_space"]:
                    self.steps.append(Prefix("bare", " "))
                if component["use_regex"]:
                    self.split(regex.parse(BYTE_LEVEL_REGEX), "Isolated")
                self.byte_level = True
            case {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme}:
                self.space = "▁"
                if scheme != "never":
                    self.steps.append(Prefix("bare" if scheme == "always" else "first bare", "▁"))
                if component["split"]:
                    self.split(regex.literal("▁"), "MergedWithNext")
            case _:
                raise EngineError(f"its pre-tokenizer {component!s:.100} is not supported")

    def split(self, pattern: regex.Node, behavior: str, invert: bool = False) -> None:
        step = Split(pattern, self.space, bytewise=self.byte_level)
        if behavior == "Contiguous":
            if not isinstance(pattern, regex.Atom):
                raise EngineError("a Contiguous split must match single characters")
            step = replace(step, pattern=regex.Repeat(pattern, 1, None))
        elif behavior == "Removed":
            step = replace(step, drop="gaps" if invert else "matches")
        elif behavior != "Isolated":
            opens_piece = (behavior == "MergedWithNext") != invert
            step = replace(step, cut_before=opens_piece, cut_after=not opens_piece)
        self.steps.append(step)
