"""Parses the part of Oniguruma's syntax that a finite automaton can run.

What a single character matches is never worked out here: an `Atom` keeps its source text, and
the reference is asked (`unicode.members`).
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from itertools import pairwise, product

from raytok.compiler import unicode
from raytok.errors import EngineError


@dataclass(frozen=True)
class Atom:
    source: str


@dataclass(frozen=True)
class Ahead:
    """Holds if the next character matches. The end of the text matches no atom."""

    atom: Atom
    negated: bool


@dataclass(frozen=True)
class Chain:
    parts: tuple[Node, ...]


@dataclass(frozen=True)
class Choice:
    """The first option that leads to a match wins."""

    options: tuple[Node, ...]


@dataclass(frozen=True)
class Repeat:
    body: Node
    least: int
    most: int | None
    lazy: bool = False


Node = Atom | Ahead | Chain | Choice | Repeat

MAX_REPEAT = 64

_ESCAPE = re.compile(
    r"\\(?:[pP]\{[^}]*\}|x\{[0-9a-fA-F]+\}|x[0-7][0-9a-fA-F]|u[0-9a-fA-F]{4}"
    r"|[sSdDwWhHtnrfvae]|[^0-9A-Za-z])"
)
_GROUP = re.compile(r"\((?:\?(?::|i:|=|!|<\w+>)|(?![?*]))")
_QUANTIFIER = re.compile(r"[?*+]|\{(\d+)\}|\{(?!,\})(\d*),(\d*)\}")
_SHORT_QUANTIFIERS = {"?": (0, 1), "*": (0, None), "+": (1, None)}
_ANCHORS = {"$": r"[^\n]", r"\z": r"[\s\S]"}

# Ignoring case, each of these also matches one character (ß, ﬆ, ﬀ, ...), which atoms cannot say.
_LIGATURES = ("ss", "st", "ff", "fi", "fl")
_FOLD_TO_ASCII = "\u017f\u212a"


def parse(pattern: str) -> Node:
    """The pattern's tree, or an `EngineError` that points at what cannot be run."""
    parser = _Parser(pattern)
    tree = parser.choice()
    if parser.at < len(pattern):
        raise parser.refusal("this syntax")
    if _can_be_empty(tree):
        raise EngineError(f"the regex {pattern} can match empty text")
    return tree


def literal(text: str) -> Node:
    return _chain([Atom(f"\\x{{{ord(character):x}}}") for character in text])


class _Parser:
    def __init__(self, pattern: str) -> None:
        self.pattern = pattern
        self.at = 0
        self.ignore_case = False

    def refusal(self, what: str) -> EngineError:
        return EngineError(
            f"{what} is not supported, at character {self.at} of the regex {self.pattern}"
        )

    def take(self, expected: str | re.Pattern[str]) -> re.Match[str] | None:
        pattern = re.compile(re.escape(expected)) if isinstance(expected, str) else expected
        if found := pattern.match(self.pattern, self.at):
            self.at = found.end()
        return found

    def choice(self) -> Node:
        options = [self.chain()]
        while self.take("|"):
            options.append(self.chain())
        return options[0] if len(options) == 1 else Choice(tuple(options))

    def chain(self) -> Node:
        parts = []
        while self.at < len(self.pattern) and self.pattern[self.at] not in "|)":
            node = self.term()
            while quantifier := self.take(_QUANTIFIER):
                node = self.repeat(node, quantifier)
            parts.append(node)
        return _chain(parts)

    def term(self) -> Node:
        for anchor, atom in _ANCHORS.items():
            if self.take(anchor):
                return Ahead(Atom(atom), negated=True)
        if opening := self.take(_GROUP):
            return self.group(opening[0])
        start = self.at
        if self.pattern[start] == "[":
            self.skip_brackets()
        elif not self.take(_ESCAPE):
            if self.pattern[start] in "\\(^{?*+":
                raise self.refusal(f"{self.pattern[start : start + 4]!r}")
            self.at += 1
        source = self.pattern[start : self.at]
        return Atom(f"(?i:{source})" if self.ignore_case else source)

    def group(self, opening: str) -> Node:
        outer_case = self.ignore_case
        self.ignore_case |= opening == "(?i:"
        body = self.choice()
        self.ignore_case = outer_case
        if not self.take(")"):
            raise self.refusal("an unclosed group")
        if opening == "(?i:":
            self.check_case_folding(body)
        if opening not in ("(?=", "(?!"):
            return body
        if not isinstance(body, Atom):
            raise self.refusal("looking more than one character ahead")
        return Ahead(body, negated=opening == "(?!")

    def repeat(self, body: Node, quantifier: re.Match[str]) -> Node:
        if _can_be_empty(body):
            raise self.refusal("repeating what can be empty")
        exactly, low, high = quantifier.groups()
        short = _SHORT_QUANTIFIERS.get(quantifier[0])
        least, most = short or (
            int(exactly or low or 0),
            int(n) if (n := exactly or high) else None,
        )
        if max(least, most or 0) > MAX_REPEAT or (most is not None and most < least):
            raise self.refusal(f"the count {quantifier[0]}")
        # In Oniguruma `{n}?` and `{n,m}+` are two quantifiers, not a lazy or possessive one.
        if not exactly and self.take("?"):
            return Repeat(body, least, most, lazy=True)
        if not (short and self.take("+")):
            return Repeat(body, least, most)
        if not isinstance(body, Atom):
            raise self.refusal("a possessive group")
        no_more = Ahead(body, negated=True)
        return Choice((body, no_more)) if most else Chain((Repeat(body, least, None), no_more))

    def skip_brackets(self) -> None:
        self.take(re.compile(r"\[\^?\]?"))
        while not self.take("]"):
            if self.pattern.startswith("[", self.at):
                self.skip_brackets()
            elif not self.take(re.compile(r"\\?.", re.DOTALL)):
                raise self.refusal("an unclosed bracket")

    def check_case_folding(self, node: Node) -> None:
        beyond_ascii = ~unicode.set_of(_FOLD_TO_ASCII)
        beyond_ascii[:0x80] = False
        for spelling in self.spellings(node):
            sets = [unicode.members(atom.source) for atom in spelling]
            if any((found & beyond_ascii).any() for found in sets):
                raise self.refusal("ignoring the case of letters beyond ASCII")
            for (first, second), pair in product(pairwise(sets), _LIGATURES):
                if first[ord(pair[0])] and second[ord(pair[1])]:
                    raise self.refusal(
                        f"ignoring the case of {pair!r}, which also matches a ligature,"
                    )

    def spellings(self, node: Node) -> list[tuple[Atom, ...]]:
        match node:
            case Atom():
                return [(node,)]
            case Choice(options):
                return [spelling for option in options for spelling in self.spellings(option)]
            case Chain(parts):
                return [sum(picks, ()) for picks in product(*map(self.spellings, parts))]
            case _:
                raise self.refusal("a repeat or lookahead that ignores case")


def _chain(parts: list[Node]) -> Node:
    return parts[0] if len(parts) == 1 else Chain(tuple(parts))


def _can_be_empty(node: Node) -> bool:
    match node:
        case Chain(parts):
            return all(map(_can_be_empty, parts))
        case Choice(options):
            return any(map(_can_be_empty, options))
        case Repeat(least=least):
            return least == 0
    return isinstance(node, Ahead)
