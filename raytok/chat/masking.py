"""Decides which control tokens of a chat stay text. Requests and jobs both ask here."""

import json
import re
from functools import lru_cache, partial
from typing import Any

from raytok.chat.marks import is_parts, text_of
from raytok.chat.sanitize import Sanitizer
from raytok.chat.template import MAX_TEMPLATES, Template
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
        sanitizer = self.sanitizer(
            self._of_turns(template) | never if never else self._of_turns(template)
        )
        if split_special:
            return sanitizer.mask(variables), sanitizer
        messages = variables["messages"]
        untrusted = [m for m in messages if m["role"] not in _TRUSTED_ROLES] * (sanitize is None)
        is_innocent = not (
            sanitizer.finds_any(_text_in(untrusted))
            or (untrusted and self._normalizer_may_forge)
            or (never and self.sanitizer(never).finds_any(_as_json(variables)))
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


def _text_in(messages: list[dict[str, Any]]) -> str:
    """All of it. The contents come first, joined as a template might join them."""
    contents, others = [], []
    for message in messages:
        if type(content := message.get("content")) is str:
            contents.append(content.strip())
            if len(message) > 2 or message["role"] != "user":
                others.append({**message, "content": None})
        else:
            parts: Any = content if is_parts(content) else ()
            contents += [(text_of(part) or "").strip() for part in parts]
            others.append(message)
    return "".join(contents) + (_as_json(others) if others else "")


_as_json = json.JSONEncoder(ensure_ascii=False, check_circular=False, default=str).encode
