"""A chat's arguments, checked in the caller's process and ready to be sent to a worker."""

from __future__ import annotations

import difflib
from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from raytok.chat.audit import Finding, check
from raytok.chat.drops import Loss, Policy, checked_drops
from raytok.chat.fitting import CHAT_FITS
from raytok.chat.habits import habits_of
from raytok.chat.media import checked_counts
from raytok.chat.message import Variables, ends_in_a_prompt
from raytok.chat.plain import plain, text_bytes, with_schemas
from raytok.chat.reading import read_chat, require_messages, role_of
from raytok.chat.template import Template, left_open
from raytok.chat.vllm import VLLM_FITS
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
    *("max_length", "truncation_side", "drop", "image_tokens"),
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


@dataclass  # nothing changes one, but a frozen one takes a microsecond longer to make
class Chat:
    """A conversation as it was given. It is read and rendered where it is encoded."""

    variables: Variables
    template: str | None
    continued_field: str | None
    sanitize: bool | None
    options: EncodeOptions
    drop: frozenset[str] = frozenset()
    image_tokens: tuple[int, ...] | None = None
    is_for_vllm: bool = False
    """Whether it must get the ids that vLLM gives it, and not those that transformers does."""
    unread: tuple[Loss, ...] = ()
    """What its request has beside the messages, and no template is given."""

    @classmethod
    def of(
        cls,
        spec: Spec,
        /,
        messages: Any,
        tools: Any = None,
        add_generation_prompt: bool | None = None,
        sanitize_control_tokens: bool | None = None,
        *,
        continue_final_message: bool | str = False,
        chat_template: str | None = None,
        split_special_tokens: bool = False,
        max_length: int | None = None,
        truncation_side: Side = "right",
        drop: Collection[str] = (),
        image_tokens: Any = None,
        **variables: Any,
    ) -> Chat:
        copy = plain(variables | {"messages": messages, "tools": with_schemas(tools)})
        copy["messages"] = checked_messages(copy["messages"])
        continued = "content" if continue_final_message is True else continue_final_message or None
        copy["add_generation_prompt"] = False if continued else add_generation_prompt
        options = EncodeOptions.of(spec, False, split_special_tokens, max_length, truncation_side)
        sanitize = None if sanitize_control_tokens is None else bool(sanitize_control_tokens)
        counts = checked_counts(image_tokens)
        chat = cls(copy, chat_template, continued, sanitize, options, checked_drops(drop), counts)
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

    def prepare(self, template: Template) -> tuple[Variables, Finding]:
        """Reads the chat, checks that nothing of it is lost, and fits it to the template."""
        habits, policy = habits_of(template), Policy(self.drop)
        given = self.variables["messages"]
        messages, losses = read_chat(given, habits, is_for_vllm=self.is_for_vllm)
        is_prompted = ends_in_a_prompt(messages, self.variables["add_generation_prompt"])
        variables = self.variables | {"messages": messages, "add_generation_prompt": is_prompted}
        audited = variables
        if self.continued_field:  # as it will be rendered
            opened = left_open(messages[-1], self.continued_field)
            audited = variables | {"messages": [*messages[:-1], opened]}
        if losses or self.unread:
            policy.enforce(self.unread, "vLLM")
            policy.enforce(losses, template.name)
        fits = VLLM_FITS if self.is_for_vllm else CHAT_FITS
        answer = None if is_prompted else len(messages) - 1
        finding = check(habits, audited, fits, policy, answer=answer)
        return finding.fit(variables, habits), finding

    def prefix_hashes(self) -> PrefixHashes:
        marks, key, size, next_size = [], 0, 0, MIN_PROMPT_CHARACTERS
        for message in self.variables["messages"]:
            content = str(message.get("content", message.get("value")))
            key, size = hash((key, content[:HASHED_CHARACTERS])), size + len(content)
            if size >= next_size:
                marks.append((key, size))
                next_size = size + size // 2
        return marks


def checked_messages(messages: Any) -> list[dict[str, Any]]:
    require_messages(messages)
    for index, message in enumerate(messages):
        if type(message) is not dict or type(message.get("role")) is not str:
            role_of(message, index)  # which raises, unless the message is in another form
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
