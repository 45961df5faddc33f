"""A chat's arguments, checked in the caller's process and ready to be sent to a worker."""

from __future__ import annotations

import difflib
import logging
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from raytok.chat.plain import plain, text_bytes, with_schemas
from raytok.chat.template import Template
from raytok.core.prefix_cache import MIN_PROMPT_CHARACTERS
from raytok.core.prompt import HASHED_CHARACTERS, PrefixHashes
from raytok.data.rows import Side
from raytok.engines.options import EncodeOptions
from raytok.errors import InputError
from raytok.forks import lazy
from raytok.loading.spec import Spec

logger = logging.getLogger("raytok")

CHAT_OPTIONS = (
    *("messages", "tools", "add_generation_prompt", "sanitize_control_tokens"),
    *("continue_final_message", "chat_template", "split_special_tokens"),
    *("max_length", "truncation_side"),
)
"""The arguments of `encode_chat` that are not just variables for the template."""


@dataclass(frozen=True)
class Chat:
    """A conversation that has not been rendered yet."""

    variables: dict[str, Any]
    """All that the template gets from the caller, `messages` and `tools` included."""
    template: str | None
    continued_field: str | None
    sanitize: bool
    options: EncodeOptions

    @classmethod
    def of(
        cls,
        spec: Spec,
        /,
        messages: Any,
        tools: Any = None,
        add_generation_prompt: bool = True,
        sanitize_control_tokens: bool = False,
        *,
        continue_final_message: bool | str = False,
        chat_template: str | None = None,
        split_special_tokens: bool = False,
        max_length: int | None = None,
        truncation_side: Side = "right",
        **variables: Any,
    ) -> Chat:
        copy = plain(variables | {"messages": messages, "tools": with_schemas(tools)})
        copy["messages"] = checked_messages(copy["messages"])
        field = "content" if continue_final_message is True else continue_final_message or None
        copy["add_generation_prompt"] = bool(add_generation_prompt) and not field
        options = EncodeOptions.of(spec, False, split_special_tokens, max_length, truncation_side)
        chat = cls(copy, chat_template, field, bool(sanitize_control_tokens), options)
        for name in filter(_resembled_option, variables):
            if name not in chat.template_of(spec).variables:
                advice = f"did you mean {_resembled_option(name)}?"
                logger.warning(f"the chat template never reads {name}; {advice}")
        return chat

    @lazy
    def nbytes(self) -> int:
        """Measuring reads all the text, and raises if some cannot be written as UTF-8."""
        return text_bytes(self.variables)

    def sized(self, nbytes: int) -> Chat:
        """For a chat from a JSON document, whose size is near enough."""
        vars(self)["nbytes"] = nbytes
        return self

    def template_of(self, spec: Spec) -> Template:
        return Template.of(spec, self.template, self.variables["tools"] is not None)

    def prefix_hashes(self) -> PrefixHashes:
        marks, key, size, next_size = [], 0, 0, MIN_PROMPT_CHARACTERS
        for message in self.variables["messages"]:
            content = str(message.get("content"))
            key, size = hash((key, content[:HASHED_CHARACTERS])), size + len(content)
            if size >= next_size:
                marks.append((key, size))
                next_size = size + size // 2
        return marks


def checked_messages(messages: Any) -> list[dict[str, Any]]:
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError(f"messages is {messages!r:.40}; expected a list of at least one")
    for index, message in enumerate(messages):
        if not isinstance(message, dict) or message.get("role") is None:
            raise InputError(f'messages[{index}] is {message!r:.40}, not a dict with a "role"')
    return list(messages)


@lru_cache(256)
def _resembled_option(name: str) -> str | None:
    return next(iter(difflib.get_close_matches(name, CHAT_OPTIONS, 1, 0.8)), None)
