"""Renders the chats of a training set: in the forms that such files have, and losing no message."""

import json
from collections.abc import Collection
from typing import Any, NamedTuple

from cachetools import LRUCache

from raytok.chat.marks import mark, with_marks
from raytok.chat.messages import convert, with_known_roles
from raytok.chat.request import checked_messages
from raytok.chat.template import Messages, Template
from raytok.engines.options import Span
from raytok.errors import InputError
from raytok.training.labels import Labeller

MAX_REMEMBERED_SHAPES = 4096

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    "human": "user",
    "gpt": "assistant",
    "observation": "tool",
}
_MEDIA = ("image", "image_url", "audio", "input_audio", "video", "video_url")


class Rendered(NamedTuple):
    text: str
    learned: list[Span]
    drops_calls: bool
    """The template writes a message, but not its tool calls."""


class _Finding(NamedTuple):
    fault: str
    drops_calls: bool


class TrainingTemplate:
    """One template, with one set of variables besides the messages and the tools."""

    def __init__(self, template: Template, name: str, variables: dict[str, Any]) -> None:
        self._template, self._name, self._takes_parts = template, name, template.takes_parts
        self._variables = {"tools": None, **variables, "add_generation_prompt": False}
        self._needs_parts = self._takes_parts and not self._takes_text()
        self._labeller: Labeller | None = None
        self._findings: LRUCache[object, _Finding] = LRUCache(MAX_REMEMBERED_SHAPES)

    def messages(self, given: Any) -> Messages:
        """ShareGPT's and OpenAI's, as the template expects them."""
        if not isinstance(given, list) or not given:
            checked_messages(given)
        messages = [self._message(message, index) for index, message in enumerate(given)]
        return with_known_roles(messages, self._template.source)

    def render(self, messages: Messages, tools: Any, is_prompt: bool = False) -> Rendered:
        variables = self._with(messages, tools) | {"add_generation_prompt": is_prompt}
        return Rendered(self._template.render(variables), [], self._checked(variables, None))

    def render_labelled(self, messages: Messages, tools: Any, learned: Collection[int]) -> Rendered:
        """And where the messages with these indices are to be learned."""
        if self._labeller is None:
            self._labeller = Labeller(
                self._template, self._name, self._variables, self._needs_parts
            )
        text, spans = self._labeller.render(variables := self._with(messages, tools), learned)
        return Rendered(text, spans, self._checked(variables, learned))

    def _with(self, messages: Messages, tools: Any) -> dict[str, Any]:
        return self._variables | {"messages": messages, "tools": tools or self._variables["tools"]}

    def _takes_text(self) -> bool:
        try:
            return mark(0) in self._template.render(
                self._with([{"role": "user", "content": mark(0)}], None)
            )
        except InputError:
            return False

    def _message(self, message: Any, index: int) -> dict[str, Any]:
        if type(message) is not dict or not isinstance(message.get("role"), str):
            message = _from_sharegpt(message, index)
        role, content = message["role"], message.get("content")
        if (usual := _ROLES.get(role) or _ROLES.get(role.strip().lower(), role)) != role:
            message = message | {"role": usual}
        if len(message) == 2 and type(content) is str and not self._needs_parts:
            return message  # type: ignore[no-any-return]
        # What is in a template's own form, and not in OpenAI's, reaches the template as it is.
        own, calls = {}, message.get("tool_calls")
        if isinstance(content, dict) or (self._takes_parts and _has_media(content)):
            own["content"] = content
        if isinstance(calls, list) and all(isinstance(c, dict) and "name" in c for c in calls):
            own["tool_calls"] = calls
        as_parts = self._takes_parts if isinstance(content, list) else self._needs_parts
        converted = message | convert(message | dict.fromkeys(own), index, as_parts) | own
        if not calls:
            converted.pop("tool_calls", None)
        return converted  # type: ignore[no-any-return]

    def _checked(self, variables: dict[str, Any], learned: Collection[int] | None) -> bool:
        """Whether tool calls are dropped. A template treats chats of one shape alike, so only the
        first is rendered again."""
        shape = (
            *map(_shape, variables["messages"]),
            bool(variables["tools"]),
            learned is not None and tuple(learned),
        )
        if (found := self._findings.get(shape)) is None:
            found = self._findings[shape] = self._examine(variables, learned)
        if found.fault:
            raise InputError(found.fault)
        return found.drops_calls

    def _examine(self, variables: dict[str, Any], learned: Collection[int] | None) -> _Finding:
        marked, drops_calls = with_marks(messages := variables["messages"]), False
        try:
            text = self._template.render(variables | {"messages": marked.messages})
        except InputError:  # it looks into the text, which the marks have changed
            return _Finding("", False)
        for index, (message, marks) in enumerate(zip(messages, marked.marks, strict=True)):
            shown = [each in text for each in marks]
            if marks and message.get("content") and not any(shown):
                role = f"{message['role']!r:.40}"
                return _Finding(
                    f"{self._name} leaves out messages[{index}], whose role is {role}", False
                )
            if calls := message.get("tool_calls"):
                drops_calls |= not all(shown[-len(calls) :])
        if self._labeller and learned is not None:
            return _Finding(self._labeller.find_fault(variables, marked, learned), drops_calls)
        return _Finding("", drops_calls)


def _shape(message: dict[str, Any]) -> object:
    if len(message) == 2 and type(content := message["content"]) is str:
        return message["role"], not content or content.isspace()
    return message["role"], *((key, type(value), bool(value)) for key, value in message.items())


def _from_sharegpt(message: Any, index: int) -> dict[str, Any]:
    match message:
        case {"from": "function_call", "value": str(text)}:
            try:
                calls = json.loads(text)
            except ValueError:
                raise InputError(f"messages[{index}] is a function_call, and not JSON") from None
            calls = calls if isinstance(calls, list) else [calls]
            tool_calls = [{"type": "function", "function": call} for call in calls]
            return {"role": "assistant", "content": "", "tool_calls": tool_calls}
        case {"from": str(role), "value": content, **others}:
            return {**others, "role": role, "content": content}  # type: ignore[dict-item]
    raise InputError(f'messages[{index}] is {message!r:.40}, not a dict with a "role"')


def _has_media(content: Any) -> bool:
    parts = content if isinstance(content, list) else ()
    return any(isinstance(part, dict) and part.get("type") in _MEDIA for part in parts)
