"""Decides which control tokens of a chat stay text. Requests and jobs both ask here."""

import re
from collections.abc import Iterable
from functools import lru_cache, partial
from typing import Any, NamedTuple

from raytok.chat.memo import Memo
from raytok.chat.message import TOOL_ROLES, Messages, Variables, looks_like_parts, text_of
from raytok.chat.plain import digest
from raytok.chat.sanitize import Sanitizer
from raytok.chat.template import MAX_TEMPLATES, Template
from raytok.errors import InputError
from raytok.forks import lazy
from raytok.loading.reference import Reference, flatten

_TRUSTED_ROLES = frozenset({"system", "developer", "assistant"})
_NONE: frozenset[str] = frozenset()
_UNTRUSTED_VARIABLES = ("tools", "documents")


class ControlTokens:
    """The added tokens of one tokenizer, and which of them a chat's text may not become."""

    def __init__(self, reference: Reference) -> None:
        self._reference, added = reference, reference.layout["added_tokens"]
        self.special = frozenset(token["content"] for token in added if token["special"])
        # Some models keep runs of whitespace as added tokens. Those control nothing.
        self.all = self.special | {
            t["content"] for t in added if t["content"].replace("▁", " ").strip()
        }
        self.sanitizer = lru_cache(MAX_TEMPLATES)(partial(Sanitizer, reference))
        self._of_turns = lru_cache(MAX_TEMPLATES)(self._find_turn_tokens)
        self._markers = lru_cache(MAX_TEMPLATES)(self._find_markers)
        self._forging_tools: Memo[bool] = Memo()

    def mask(
        self,
        template: Template,
        variables: Variables,
        sanitize: bool | None,
        split_special: bool,
        never: frozenset[str] = _NONE,
    ) -> tuple[Variables, Sanitizer | None]:
        """Returns the variables to render, and what must encode that text, unless it is plain text.

        By default, only what comes from users and tools is masked: their messages, the tools'
        descriptions and the documents. The tokens of `never` are masked in any text.
        """
        if sanitize:
            sanitizer = self.sanitizer(self.all)
            return sanitizer.mask(variables), sanitizer
        if sanitize is False and not split_special and not never:
            return variables, None
        of_turns = self._of_turns(template)
        tokens = of_turns | never if never else of_turns
        is_guarded = sanitize is None
        untrusted, results = _untrusted_texts(variables) if is_guarded else ([], [])
        markers = self._forged_markers(template, results) if results else _NONE
        if not (split_special or markers or self._may_forge(variables, untrusted, tokens, never)):
            return variables, None

        sanitizer = self.sanitizer(tokens | markers)
        masking = _Masking(sanitizer, never, markers - never, is_guarded, split_special)
        return masking.of(variables), sanitizer

    def _may_forge(
        self,
        variables: Variables,
        untrusted: list[str],
        tokens: frozenset[str],
        never: frozenset[str],
    ) -> bool:
        if never and self.sanitizer(never).finds_any(_add_texts([variables], [])):
            return True
        if not untrusted:
            return False
        sanitizer, tools = self.sanitizer(tokens), variables["tools"]
        if self._normalizer_may_forge or sanitizer.finds_any(untrusted):
            return True
        # The same tools come with one request after another.
        return bool(tools) and self._forging_tools.get(
            (digest(tools), sanitizer), lambda: sanitizer.finds_any(_add_texts([tools], []))
        )

    def _forged_markers(self, template: Template, results: list[str]) -> frozenset[str]:
        """Returns all of the template's markers if a result has one. Masking them is slow."""
        markers = self._markers(template)
        return markers if markers and self.sanitizer(markers).finds_any(results) else _NONE

    def _find_markers(self, template: Template) -> frozenset[str]:
        """Returns the other added tokens that the template writes, such as `<tool_call>`."""
        others = self.all - self._of_turns(template)
        return frozenset(token for token in others if token in template.source)

    def _find_turn_tokens(self, template: Template) -> frozenset[str]:
        """The special tokens, and those that mark turns without being called so, as DeepSeek's."""
        chat = [{"role": role, "content": "a"} for role in ("user", "assistant", "user")]
        try:
            text = template.render({"messages": chat, "tools": None})
        except InputError:
            return self.special
        headers = (t for t in self.all if t in text and re.search("(?i)user|assistant", t))
        return self.special.union(headers)

    @lazy
    def _normalizer_may_forge(self) -> bool:
        """As NFKC makes `</s>` of `＜/s＞`."""
        steps = flatten(self._reference.layout["normalizer"])
        return any(
            step["type"] not in ("NFC", "Prepend") and step.get("content") != "▁" for step in steps
        )


class _Masking(NamedTuple):
    """Masks one chat."""

    sanitizer: Sanitizer
    never: frozenset[str]
    markers: frozenset[str]
    """Only results have these masked."""
    masks_untrusted: bool
    masks_all: bool

    def of(self, variables: Variables) -> Variables:
        copy = {
            name: self._value(value, name not in _UNTRUSTED_VARIABLES)
            for name, value in variables.items()
            if name != "messages"
        }
        copy["messages"] = [
            self._value(message, message["role"] in _TRUSTED_ROLES, message["role"] in TOOL_ROLES)
            for message in variables["messages"]
        ]
        return copy

    def _value(self, value: Any, is_trusted: bool, is_a_result: bool = False) -> Any:
        if self.masks_all or (self.masks_untrusted and not is_trusted):
            return self.sanitizer.mask(value, spared=() if is_a_result else self.markers)
        return self.sanitizer.mask(value, self.never)


def _add_texts(values: Iterable[Any], texts: list[str]) -> list[str]:
    for value in values:
        if type(value) is str:
            texts.append(value)
        elif type(value) is dict:
            _add_texts(value, texts)
            _add_texts(value.values(), texts)
        elif type(value) in (list, tuple):
            _add_texts(value, texts)
    return texts


def _untrusted_texts(variables: Variables) -> tuple[list[str], list[str]]:
    """Returns the contents in order and then all else; and those of them that are tools' results.

    The first list is empty only if the chat has nothing untrusted.
    """
    messages: Messages = variables["messages"]
    contents: list[str] = []
    others: list[str] = [""] if variables["tools"] else []
    results: list[str] = []
    for message in messages:
        role = message["role"]
        if role in _TRUSTED_ROLES:
            continue
        content = message.get("content")
        if type(content) is str:
            contents.append(content)
            if role == "user" and len(message) == 2:
                continue
            if role == "tool" and len(message) == 3 and type(message.get("tool_call_id")) is str:
                results.append(content)
                others.append(message["tool_call_id"])
                continue
        elif content and looks_like_parts(content):
            contents += filter(None, map(text_of, content))
        start = len(others)
        for key, value in message.items():
            if type(key) is type(value) is str:
                others += (key, value) if value is not content else (key,)
            else:
                _add_texts((key, value), others)
        if role in TOOL_ROLES:
            results += [content] if type(content) is str else others[start:]
    if variables.get("documents"):
        _add_texts([variables["documents"]], others)
    return contents + others, results
