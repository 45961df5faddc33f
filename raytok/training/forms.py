"""Reads chats in the forms that training sets have, into the one that templates take."""

import contextlib
import json
import re
from typing import Any

from raytok.chat.messages import convert
from raytok.chat.template import TOOL_ROLES, Messages
from raytok.errors import InputError
from raytok.training.kinds import Record

MAY_BE_A_CHAT = r"^\s*\[\s*\{"
"""For Python and for Arrow."""
may_be_a_chat = re.compile(MAY_BE_A_CHAT).match

MAX_JSON_LAYERS = 4

_OPENS_AN_OBJECT = re.compile(r"\s*\{").match
_OPENS_A_MESSAGE = re.compile(
    MAY_BE_A_CHAT + r"""\s*(["'](role|from)["']\s*:\s*["'](user|system|human)["']"""
    r"""|'(content|value)':(?s:.*)'(role|from)':)"""
)
"""Also as Python prints one, which is how pandas saves it in a CSV file."""
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", *TOOL_ROLES)},
    "human": "user",
    "gpt": "assistant",
    "observation": "tool",
}
_MEDIA = ("image", "image_url", "audio", "input_audio", "video", "video_url")
_LEARNING_KEYS = ("weight", "loss", "train", "training")
_LIKE_A_LEARNING_KEY = re.compile("loss|train|weight|mask|learn|label|ignor|skip|supervis", re.I)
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
            if is_a_message(message) and read_message(message, 0)["role"] == "assistant":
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


def is_learned(message: dict[str, Any], index: int) -> bool:
    """Unless one of its keys says that it is not."""
    learned = True
    for key, value in message.items() if len(message) > 2 else ():
        if value is not None and _LIKE_A_LEARNING_KEY.search(key):
            verdict = _VERDICTS.get(str(value).lower())
            if key.lower() not in _LEARNING_KEYS or verdict is None:
                raise InputError(
                    f"messages[{index}] has {key!r:.40}: {value!r:.40}, which may say what is "
                    'learned; write "weight": 0 or 1 instead, or remove it'
                )
            learned &= verdict
    return learned


def read_message(message: Any, index: int) -> dict[str, Any]:
    """With one of the usual roles, if it has another name for one."""
    if type(message) is not dict or not isinstance(message.get("role"), str):
        message = _from_sharegpt(message, index)
    role = message["role"]
    if (usual := _ROLES.get(role) or _ROLES.get(role.strip().lower(), role)) != role:
        return message | {"role": usual}  # type: ignore[no-any-return]
    return message  # type: ignore[no-any-return]


def for_a_template(
    message: dict[str, Any], index: int, takes_parts: bool, needs_parts: bool
) -> dict[str, Any]:
    """What is in a template's own form, and not in OpenAI's, reaches the template as it is."""
    own, content = {"tool_calls": _calls(message, index)}, message.get("content")
    parts = content if isinstance(content, list) else ()
    has_media = any(isinstance(part, dict) and part.get("type") in _MEDIA for part in parts)
    if isinstance(content, dict) or (takes_parts and has_media):
        own["content"] = content
    as_parts = takes_parts if isinstance(content, list) else needs_parts
    converted = message | convert(message | dict.fromkeys(own), index, as_parts) | own
    converted.pop("function_call", None)
    if not converted["tool_calls"]:
        del converted["tool_calls"]
    return converted


def _calls(message: dict[str, Any], index: int) -> Any:
    if not (message.get("tool_calls") or message.get("function_call")):
        return None
    place = f"a call in messages[{index}]"
    calls = _parsed(message.get("tool_calls"), place) or []
    calls = calls if isinstance(calls, list) else [calls]
    if older := _parsed(message.get("function_call"), place):
        calls = [*calls, {"type": "function", "function": older}]
    return [_call(_parsed(call, place), place) for call in calls]


def _call(call: Any, place: str) -> dict[str, Any]:
    if isinstance(call, dict) and isinstance(call.get("function"), dict):
        return call | {"function": _call(call["function"], place)}
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        raise InputError(f"{place} names no function")
    if call.get("arguments") is None and (others := call.keys() & {"parameters", "args", "input"}):
        raise InputError(f'{place} has "{min(others)}"; call that "arguments"')
    arguments = _parsed(call.get("arguments"), f"the arguments of {place}")
    if not isinstance(arguments, dict | None):
        raise InputError(f"the arguments of {place} are {arguments!r:.40}, not a JSON object")
    return call | {"arguments": arguments or {}}


def _parsed(value: Any, name: str) -> Any:
    """Some programs encode JSON text again."""
    for _ in range(MAX_JSON_LAYERS):
        try:
            value = json.loads(value.strip() or "null") if isinstance(value, str) else value
        except (ValueError, RecursionError) as error:
            raise InputError(f"{name} cannot be read as JSON: {error}") from None
    return value


def _from_sharegpt(message: Any, index: int) -> dict[str, Any]:
    match message:
        case {"from": "function_call", "value": value, **others}:
            calls = _parsed(value, f"the function_call in messages[{index}]")
            calls = calls if isinstance(calls, list) else [calls]
            tool_calls = [{"type": "function", "function": call} for call in calls]
            return {**others, "role": "assistant", "content": "", "tool_calls": tool_calls}  # type: ignore[dict-item]
        case {"from": str(role), "value": content, **others}:
            return {**others, "role": role, "content": content}  # type: ignore[dict-item]
    raise InputError(f'messages[{index}] is {message!r:.40}, not a dict with a "role"')
