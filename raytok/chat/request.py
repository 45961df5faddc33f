"""A chat's arguments, checked in the caller's process and ready to be sent to a worker."""

from __future__ import annotations

import difflib
from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from raytok.chat.audit import audit_of, with_parts_joined
from raytok.chat.drops import checked_drops
from raytok.chat.plain import plain, text_bytes, with_schemas
from raytok.chat.template import Template, left_open
from raytok.core.prefix_cache import MIN_PROMPT_CHARACTERS
from raytok.core.prompt import HASHED_CHARACTERS, PrefixHashes
from raytok.data.rows import Side
from raytok.engines.options import EncodeOptions
from raytok.errors import InputError
from raytok.forks import lazy
from raytok.loading.spec import Spec

CHAT_OPTIONS = (
    *("messages", "tools", "add_generation_prompt", "sanitize_control_tokens"),
    *("continue_final_message", "chat_template", "split_special_tokens"),
    *("max_length", "truncation_side", "drop"),
)
"""The arguments of `encode_chat` that are not just variables for the template."""
MAX_FIELDS = 256
"""Of a request, or variables of a template. Each is compared with the names that are known."""

_NOT_HONOURED: dict[str, tuple[bool | None, str]] = {
    "tokenize": (True, "render_chat gives the text, and encode_chat the ids"),
    "add_special_tokens": (False, "only the template adds them"),
    "truncation": (False, "pass max_length alone"),
    "padding": (False, "pad the ids yourself"),
    "return_tensors": (None, "the ids go to any framework through DLPack"),
    "return_dict": (False, "only the ids are returned"),
    "return_assistant_tokens_mask": (False, "a file job and encode_dataset give labels"),
    "tokenizer_kwargs": (None, "pass each option by its own name"),
}
"""Keywords of transformers, each with the value that asks for nothing, and what to do."""


@dataclass(frozen=True)
class Chat:
    """A conversation that has not been rendered yet."""

    variables: dict[str, Any]
    """All that the template gets from the caller, `messages` and `tools` included."""
    template: str | None
    continued_field: str | None
    sanitize: bool | None
    options: EncodeOptions
    drop: frozenset[str] = frozenset()
    keeps_generation_prompt: bool = True
    """When it is truncated."""

    @classmethod
    def of(
        cls,
        spec: Spec,
        /,
        messages: Any,
        tools: Any = None,
        add_generation_prompt: bool = True,
        sanitize_control_tokens: bool | None = None,
        *,
        continue_final_message: bool | str = False,
        chat_template: str | None = None,
        split_special_tokens: bool = False,
        max_length: int | None = None,
        truncation_side: Side = "right",
        drop: Collection[str] = (),
        **variables: Any,
    ) -> Chat:
        copy = plain(variables | {"messages": messages, "tools": with_schemas(tools)})
        copy["messages"] = checked_messages(copy["messages"])
        continued = "content" if continue_final_message is True else continue_final_message or None
        copy["add_generation_prompt"] = bool(add_generation_prompt) and not continued
        options = EncodeOptions.of(spec, False, split_special_tokens, max_length, truncation_side)
        sanitize = None if sanitize_control_tokens is None else bool(sanitize_control_tokens)
        chat = cls(copy, chat_template, continued, sanitize, options, checked_drops(drop))
        if variables:
            refuse_unread(variables, chat.template_of(spec))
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

    def checked_variables(self, template: Template) -> dict[str, Any]:
        """Refuses a chat that the template would leave something out of."""
        audited = self.variables
        if self.continued_field:  # as it will be rendered
            *earlier, last = audited["messages"]
            audited = audited | {"messages": [*earlier, left_open(last, self.continued_field)]}
        needs_text = audit_of(template).needs_text(audited, self.drop)
        return with_parts_joined(self.variables)[0] if needs_text else self.variables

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
        if type(message) is not dict or type(message.get("role")) is not str:
            raise InputError(f'messages[{index}] is {message!r:.40}, not a dict with a "role"')
    return list(messages)


def refuse_unread(variables: dict[str, Any], template: Template) -> None:
    """Any other variable may be one for another model's template."""
    if len(variables) > MAX_FIELDS:
        raise InputError(f"a template may be given at most {MAX_FIELDS} variables")
    for name, value in variables.items():
        if name in _NOT_HONOURED:
            harmless, advice = _NOT_HONOURED[name]
            advice = "" if value is None or value is harmless else advice
        else:
            meant = resembled(name, CHAT_OPTIONS, 0.8) or resembled(name, template.variables, 0.9)
            advice = meant and f"did you mean {meant}?"
        if advice and name not in template.variables:
            raise InputError(f"neither raytok nor the chat template reads {name}; {advice}")


@lru_cache(1024)
def resembled(name: str, known: Collection[str], least: float) -> str:
    return "".join(difflib.get_close_matches(str(name)[:64].lower(), known, 1, least))
