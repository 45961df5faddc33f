"""Restates what a tokenizer does before its model, as a list of steps that any engine can follow.

Each step works on one *segment* at a time: the text between two ends that earlier steps have
found. Empty segments vanish. The segments that the last step leaves are the *pieces*.
"""

import base64
from dataclasses import dataclass, replace
from typing import Any, Literal

from raytok.compiler import regex, unicode
from raytok.errors import EngineError
from raytok.loading.byte_level import BYTE_LEVEL_REGEX
from raytok.loading.reference import Reference, flatten

# With the limits in `regex`, these bound the time and the memory that compiling can take.
MAX_STEPS = 24
MAX_ADDED_TOKEN_BYTES = 1024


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


@dataclass(frozen=True)
class Normalize:
    form: Literal["NFC", "NFKC", "NFD", "NFKD"]


@dataclass(frozen=True)
class MapCharacters:
    """Replace each character as one of the reference's normalizers would."""

    normalizer: str
    arguments: tuple[bool, ...] = ()


@dataclass(frozen=True)
class Precompiled:
    charsmap: bytes


@dataclass(frozen=True)
class Strip:
    left: bool
    right: bool


@dataclass(frozen=True)
class Replace:
    pattern: regex.Node
    content: str


@dataclass(frozen=True)
class Prefix:
    """Put text before each segment, unless that starts with one of some characters."""

    text: str
    unless: str = ""
    first_only: bool = False
    """Only before a segment that starts where its document does."""


@dataclass(frozen=True)
class Split:
    pattern: regex.Node
    cut_before: bool = True
    cut_after: bool = True
    drop: Literal["nothing", "matches", "gaps"] = "nothing"


@dataclass(frozen=True)
class SpellBytes:
    """Write each byte as the printable character that `ByteLevel` has for it."""


Step = (
    FindAdded
    | Normalize
    | MapCharacters
    | Precompiled
    | Strip
    | Replace
    | Prefix
    | Split
    | SpellBytes
)

SPACE = regex.literal(" ")
_WHITESPACE = regex.Atom(r"\s")


def describe(reference: Reference) -> tuple[Step, ...]:
    """The tokenizer's steps, or an `EngineError` that names the part that does not fit."""
    layout, builder = reference.layout, _Builder()
    builder.find_added([token for token in layout["added_tokens"] if not token["normalized"]])
    for normalizer in flatten(layout["normalizer"]):
        builder.normalize(normalizer)
    builder.find_added(
        [
            token | {"content": reference.normalize(token["content"])}
            for token in layout["added_tokens"]
            if token["normalized"]
        ]
    )
    for pre_tokenizer in flatten(layout["pre_tokenizer"]):
        builder.pre_tokenize(pre_tokenizer)
    regex.check_size([step.pattern for step in builder.steps if isinstance(step, Split | Replace)])
    return tuple(builder.steps)


class _Builder:
    def __init__(self) -> None:
        self.steps: list[Step] = []

    def add(self, step: Step) -> None:
        if len(self.steps) == MAX_STEPS:
            raise EngineError(f"it has more than {MAX_STEPS} steps before its model")
        self.steps.append(step)
        # SentencePiece's `▁` prefix is a space put there before spaces are replaced. Said that
        # way, a cut can leave out a space for the right side to get back.
        match self.steps[-2:]:
            case [Prefix(text, "", False), Replace(pattern, content) as spaces] | [
                Replace(pattern, content) as spaces,
                Prefix(text, "", False),
            ] if pattern == SPACE and content == text:
                self.steps[-2:] = Prefix(" "), spaces

    def find_added(self, entries: list[dict[str, Any]]) -> None:
        fields = AddedToken.__dataclass_fields__
        tokens = tuple(AddedToken(**{name: entry[name] for name in fields}) for entry in entries)
        contents = {token.content for token in tokens}
        if "" in contents or len(contents) < len(tokens):
            raise EngineError("its normalizer erases an added token, or makes two alike")
        if any(len(content.encode()) > MAX_ADDED_TOKEN_BYTES for content in contents):
            raise EngineError(f"an added token has more than {MAX_ADDED_TOKEN_BYTES} bytes")
        if tokens:
            self.add(FindAdded(tokens))

    def normalize(self, component: dict[str, Any]) -> None:
        match component:
            case {"type": "NFC" | "NFKC" | "NFD" | "NFKD" as form}:
                self.add(Normalize(form))
            case {"type": "Lowercase" | "StripAccents" | "Nmt" as kind}:
                self.add(MapCharacters(kind))
            case {"type": "BertNormalizer", "lowercase": lower, "strip_accents": strip}:
                cleaning = component["clean_text"], component["handle_chinese_chars"]
                strip = lower if strip is None else strip
                if any(cleaning):
                    self.add(MapCharacters("BertNormalizer", (*cleaning, False, False)))
                if strip:
                    self.add(Normalize("NFD"))
                if strip or lower:
                    self.add(MapCharacters("BertNormalizer", (False, False, strip, lower)))
            case {"type": "Precompiled", "precompiled_charsmap": charsmap}:
                self.add(Precompiled(base64.b64decode(charsmap)))
            case {"type": "Strip", "strip_left": left, "strip_right": right}:
                self.add(Strip(left, right))
            case {"type": "Replace", "pattern": pattern, "content": content}:
                self.add(Replace(_pattern(pattern), content))
            case {"type": "Prepend", "prepend": text} if text:
                self.add(Prefix(text))
            case _:
                raise EngineError(f"its normalizer {component!s:.100} is not supported")

    def pre_tokenize(self, component: dict[str, Any]) -> None:
        match component:
            case {"type": "Split", "pattern": {"String": " "}, "invert": False} if self.spaceless():
                pass
            case {"type": "Split", "pattern": pattern, "behavior": behavior, "invert": invert}:
                self.split(_pattern(pattern), behavior, invert)
            case {"type": "CharDelimiterSplit", "delimiter": delimiter}:
                self.split(regex.literal(delimiter), "Removed")
            case {"type": "Digits", "individual_digits": individual}:
                self.split(regex.Atom(unicode.DIGIT), "Isolated" if individual else "Contiguous")
            case {"type": "Punctuation", "behavior": behavior}:
                self.split(regex.Atom(unicode.PUNCTUATION), behavior)
            case {"type": "WhitespaceSplit"}:
                self.split(_WHITESPACE, "Removed")
            case {"type": "BertPreTokenizer"}:
                self.split(_WHITESPACE, "Removed")
                self.split(regex.Atom(unicode.PUNCTUATION), "Isolated")
            case {"type": "Whitespace"}:
                kinds = unicode.WORD, unicode.NOT_WORD
                runs = tuple(regex.Repeat(regex.Atom(kind), 1, None) for kind in kinds)
                self.split(regex.Choice(runs), "Removed", invert=True)
            case {"type": "ByteLevel"} if SpellBytes() not in self.steps:
                if component["add_prefix_space"]:
                    self.add(Prefix(" ", unless=" "))
                if component["use_regex"]:
                    self.split(regex.parse(BYTE_LEVEL_REGEX), "Isolated")
                self.add(SpellBytes())
            case {"type": "Metaspace", "replacement": mark, "prepend_scheme": scheme}:
                if scheme == "first":
                    self.check_start_is_known()
                if scheme != "never":
                    self.add(Prefix(" ", " " + mark, first_only=scheme == "first"))
                self.add(Replace(SPACE, mark))
                if component["split"]:
                    self.split(regex.literal(mark), "MergedWithNext")
            case _:
                raise EngineError(f"its pre-tokenizer {component!s:.100} is not supported")

    def split(self, pattern: regex.Node, behavior: str, invert: bool = False) -> None:
        step = Split(pattern)
        if behavior == "Contiguous":
            if not isinstance(pattern, regex.Atom):
                raise EngineError("a Contiguous split must match single characters")
            step = replace(step, pattern=regex.Repeat(pattern, 1, None))
        elif behavior == "Removed":
            step = replace(step, drop="gaps" if invert else "matches")
        elif behavior != "Isolated":
            opens_piece = (behavior == "MergedWithNext") != invert
            step = replace(step, cut_before=opens_piece, cut_after=not opens_piece)
        self.add(step)

    def spaceless(self) -> bool:
        """Whether the last change to the text has left no space in it."""
        match [step for step in self.steps if not isinstance(step, FindAdded | Split)]:
            case [*_, Replace(pattern, content)]:
                return pattern == SPACE and " " not in content
        return False

    def check_start_is_known(self) -> None:
        """The reference goes by where each character came from, which these steps blur."""
        is_split = False
        for step in self.steps:
            is_split |= isinstance(step, Split)
            if isinstance(step, Prefix | SpellBytes) or (is_split and isinstance(step, Replace)):
                raise EngineError('a Metaspace with the scheme "first" follows another prefix')


def _pattern(pattern: dict[str, str]) -> regex.Node:
    if pattern.get("String") == "":
        raise EngineError("one of its patterns is empty")
    return regex.parse(pattern["Regex"]) if "Regex" in pattern else regex.literal(pattern["String"])
