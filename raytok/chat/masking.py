"""Decides which control tokens of a chat stay text. Requests and jobs both ask here."""

import re
from collections.abc import Iterable
from functools import lru_cache, partial
from typing import Any

from raytok.chat.marks import is_parts, text_of
from raytok.chat.sanitize import Sanitizer
from raytok.chat.template import MAX_TEMPLATES, Messages, Template
from raytok.errors import InputError
from raytok.forks import lazy
from raytok.loading.reference import Reference, flatten

_TRUSTED_ROLES = frozenset({"system", "developer", "assistant"})


class ControlTokens:
    """Of one tokenizer."""

    def __init__(self, reference: Reference) -> None:
        self._reference, added = reference, reference.layout["added_tokens"]
        self.special = frozenset(token["content"] for token in added if token["special"])
        # Some models keep runs of whitespace as added tokens. Those control nothing.
        self.all = self.special | {
            t["content"] for t in added if t["content"].replace("▁", " ").strip()
        }
        self.sanitizer = lru_cache(MAX_TEMPLATES)(partial(Sanitizer, reference))
        self._of_turns = lru_cache(MAX_TEMPLATES)(self._find_turn_tokens)

    def mask(
        self,
        template: Template,
        variables: dict[str, Any],
        sanitize: bool | None,
        split_special: bool,
        never: frozenset[str] = frozenset(),
    ) -> tuple[dict[str, Any], Sanitizer | None]:
        """The variables to render, and what must encode that text, unless it is plain text.

        By default, only what users and tools wrote is masked. The tokens of `never` are masked in
        any text.
        """
        if sanitize:
            sanitizer = self.sanitizer(self.all)
            return sanitizer.mask(variables), sanitizer
        if sanitize is False and not split_special and not never:
            return variables, None
        of_turns = self._of_turns(template)
        sanitizer = self.sanitizer(of_turns | never if never else of_turns)
        if split_special:
            return sanitizer.mask(variables), sanitizer
        messages = variables["messages"]
        untrusted = _untrusted_texts(messages) if sanitize is None else []
        is_innocent = not (
            sanitizer.finds_any(untrusted)
            or (untrusted and self._normalizer_may_forge)
            or (never and self.sanitizer(never).finds_any(_add_texts([variables], [])))
        )
        if is_innocent:
            return variables, None
        masked = sanitizer.mask(variables | {"messages": None}, never)
        masked["messages"] = [
            sanitizer.mask(m, None if untrusted and m["role"] not in _TRUSTED_ROLES else never)
            for m in messages
        ]
        return masked, sanitizer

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


def _untrusted_texts(messages: Messages) -> list[str]:
    """Their contents in order, and then all else."""
    contents: list[str] = []
    others: list[str] = []
    for message in messages:
        if (role := message["role"]) in _TRUSTED_ROLES:
            continue
        if type(content := message.get("content")) is str:
            contents.append(content)
        elif content and is_parts(content):
            contents += filter(None, map(text_of, content))
        if role != "user" or len(message) != 2 or type(content) is not str:
            for key, value in message.items():
                if type(key) is type(value) is str:
                    others += (key, value) if value is not content else (key,)
                else:
                    _add_texts((key, value), others)
    return contents + others
