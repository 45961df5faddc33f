"""Reads what a training row has around its messages: JSON text, tools, a system prompt, marks."""

import contextlib
import json
import re
from typing import Any

from raytok.chat.keys import is_a_learning_mark
from raytok.chat.message import Message, Messages, fields_of, is_parts
from raytok.chat.reading import role_of, usual_role
from raytok.errors import InputError
from raytok.training.kinds import Record

MAY_BE_A_CHAT = r"^\s*\[\s*\{"
"""For Python and for Arrow."""
may_be_a_chat = re.compile(MAY_BE_A_CHAT).match

_OPENS_AN_OBJECT = re.compile(r"\s*\{").match
_OPENS_A_MESSAGE = re.compile(
    MAY_BE_A_CHAT + r"""\s*(["'](role|from)["']\s*:\s*["'](user|system|human)["']"""
    r"""|'(content|value)':(?s:.*)'(role|from)':)"""
)
"""Also as Python prints one, which is how pandas saves it in a CSV file."""
_LEARNING_KEYS = ("weight", "loss", "train", "training")
_VERDICTS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


def as_chat(text: str) -> Any:
    """The messages that a text holds as JSON, or else the text."""
    if not may_be_a_chat(text):
        return text
    try:
        messages = json.loads(text)
    except (ValueError, RecursionError) as error:
        if _OPENS_A_MESSAGE.match(text):
            raise InputError(f"it looks like a chat, but is not valid JSON: {error}") from None
        return text
    return messages if all(map(is_a_message, messages)) else text


def as_answer(text: str) -> Any:
    """As `as_chat`, but the JSON may also be one message of the assistant's."""
    if _OPENS_AN_OBJECT(text):
        with contextlib.suppress(ValueError, RecursionError):
            message = json.loads(text)
            if is_a_message(message) and usual_role(role_of(message)) == "assistant":
                return [message]
    return as_chat(text)


def is_a_message(value: Any) -> bool:
    match value:
        case {"from": str(), "value": _}:
            return True
        case {"role": str()}:
            return bool(value.keys() & {"content", "tool_calls", "function_call"})
    return False


def json_value(record: Record, name: str, kind: type) -> Any:
    """A file whose columns must each have one type holds it as JSON text."""
    try:
        value = record.get(name)
        value = json.loads(value or "null") if isinstance(value, str | bytes) else value
        if kind is list and isinstance(value, list):
            value = [json.loads(item) if isinstance(item, str) else item for item in value]
    except ValueError as error:
        raise InputError(f'"{name}" is not valid JSON: {error}') from None
    if value and not isinstance(value, kind):
        raise InputError(f'"{name}" is {value!r:.40}, not a {kind.__name__}')
    return value or None


def tools_of(record: Record) -> list[Any] | None:
    tools, functions = json_value(record, "tools", list), json_value(record, "functions", list)
    if functions:
        wrapped = ({"type": "function", "function": function} for function in functions)
        tools = (tools or []) + [each for each in wrapped if each not in (tools or ())]
    return tools  # type: ignore[no-any-return]


def with_system(messages: Messages, system: Any) -> Messages:
    """`system` is from the row's system column."""
    if not isinstance(system, str):
        raise InputError(f"the system column holds {system!r:.40}, not text")
    if not system.strip():
        return messages
    if not messages or messages[0].get("role") not in ("system", "developer"):
        return [{"role": "system", "content": system}, *messages]
    if (own := messages[0].get("content")) in (system, [{"type": "text", "text": system}]):
        return messages
    if own:
        raise InputError("the system column and the first message are two system prompts; keep one")
    return [messages[0] | {"content": system}, *messages[1:]]


def is_learned(message: Message, index: int) -> bool:
    """A message is learned unless one of its keys says that it is not."""
    content = message.get("content")
    has_parts = type(content) is list and is_parts(content, message["role"])
    for number, part in enumerate(message["content"] if has_parts else ()):
        if not _verdict(part, f"messages[{index}].content[{number}]"):
            raise InputError(
                f"messages[{index}].content[{number}] is marked as not learned, but only a whole "
                'message can be; give that "weight": 0, or remove the mark'
            )
    return len(message) <= 2 or _verdict(fields_of(message), f"messages[{index}]")


def _verdict(fields: dict[str, Any], place: str) -> bool:
    learned = True
    for key in filter(is_a_learning_mark, fields):
        verdict = _VERDICTS.get(str(fields[key]).lower())
        if key.lower() not in _LEARNING_KEYS or verdict is None:
            raise InputError(
                f"{place} has {key!r:.40}: {fields[key]!r:.40}, which may say what is learned; "
                'write "weight": 0 or 1 instead, or remove it'
            )
        learned &= verdict
    return learned
