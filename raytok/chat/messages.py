"""Turns the messages and tools that OpenAI's clients send into those that templates expect.

Clients send nulls, lists of parts, and arguments as JSON text. The rules are vLLM 0.35's. Where
vLLM refuses something that has only one sensible reading, it is taken.
"""

import json
from typing import Any

from raytok.chat.request import checked_messages
from raytok.chat.template import Messages
from raytok.errors import InputError

_TEXT_FIELDS = {
    **dict.fromkeys(("text", "input_text", "output_text", None), "text"),
    "refusal": "refusal",
    "thinking": "thinking",
}
"""By a part's type."""
_PART_FIELDS = {
    *("type", "text", "refusal", "thinking", "name", "uuid", "closed", "data", "file"),
    *("audio_embeds", "audio_url", "input_audio", "image_embeds", "image_pil", "image_url"),
    *("video_embeds", "video_url", "prompt_cache_breakpoint"),
}
"""A part's other fields reach the template."""
_BILLING_HEADER = "x-anthropic-billing-header"


def convert_chat(messages: Any, source: str, as_parts: bool) -> Messages:
    """`source` is the template's text."""
    converted = [convert(m, i, as_parts) for i, m in enumerate(checked_messages(messages))]
    return with_known_roles(converted, source)


def convert(message: dict[str, Any], index: int, as_parts: bool) -> dict[str, Any]:
    role, content = message["role"], message.get("content")
    if role == "assistant" and not content and isinstance(message.get("refusal"), str):
        content = message["refusal"] or content
    if as_parts or role == "system" or type(content) is not str:
        content = _content(content, role, index, as_parts)
    converted = {"role": role, "content": content}
    if len(message) == 2 and "content" in message:
        return converted
    calls = _tool_calls(given, index) if (given := message.get("tool_calls")) else None
    if role == "assistant":
        if calls:
            converted["tool_calls"] = calls
        for name in ("reasoning_content", "reasoning"):
            if (reasoning := message.get(name)) is not None:
                converted["reasoning"] = converted["reasoning_content"] = reasoning
    elif role == "tool" and "tool_call_id" in message:
        converted["tool_call_id"] = message["tool_call_id"]
    for name in ("name", "task"):
        if isinstance(message.get(name), str):
            converted[name] = message[name]
    return converted | {"tools": message.get("tools")} if role == "developer" else converted


def _content(content: Any, role: str, index: int, as_parts: bool) -> str | list[dict[str, Any]]:
    if not isinstance(content, str | list | None):
        raise InputError(f"messages[{index}].content is neither text nor a list of parts")
    given = [content] if isinstance(content, str) else content or []
    parts = [part for item in given if (part := _part(item, role, index))]
    if as_parts and (role != "tool" or any(part["type"] != "text" for part in parts)):
        return parts
    texts = (part.get("text", part.get("name")) for part in parts)
    return "\n".join(text for text in texts if text or as_parts)  # type: ignore[misc]


def _part(part: Any, role: str, index: int) -> dict[str, Any] | None:
    match part:
        case str():
            part = {"type": "text", "text": part}
        case {"type": "tool_reference", "name": str(name)}:
            return {"type": "tool_reference", "name": name}
        case {"type": "text" | "refusal" as kind} if part.get(kind) is None:
            return None
    kind = part.get("type") if isinstance(part, dict) else ""
    field = _TEXT_FIELDS.get(kind) if isinstance(kind, str | None) else None
    if not field or not isinstance(text := part.get(field), str):
        raise InputError(f"messages[{index}]: every part must be text, and one is {part!r:.40}")
    if role == "system" and kind == "text" and text.startswith(_BILLING_HEADER):
        text = text.partition("\n")[2]
        if not text:
            return None
    return {"type": "text", "text": text} | {k: v for k, v in part.items() if k not in _PART_FIELDS}


def _tool_calls(calls: Any, index: int) -> list[dict[str, Any]]:
    converted = []
    for call in calls if isinstance(calls, list) else [calls]:
        function = call.get("function") if isinstance(call, dict) else None
        if not isinstance(function, dict):
            raise InputError(f"messages[{index}]: every tool call must have a function")
        converted.append(call | {"function": function | {"arguments": _arguments(function)}})
    return converted


def _arguments(function: dict[str, Any]) -> dict[str, Any]:
    """A model that was cut off leaves text that is not JSON, and the conversation goes on."""
    if isinstance(arguments := function.get("arguments"), str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            return {}
    return arguments if isinstance(arguments, dict) else {}


def with_known_roles(messages: Messages, source: str) -> Messages:
    """For a template that never names the role `developer`, it is `system`, and there is one."""
    if "developer" not in [message["role"] for message in messages]:
        return messages
    if "'developer'" in source or '"developer"' in source:
        return messages
    first = [message for message in messages if message["role"] in ("system", "developer")]
    others = [message for message in messages if message["role"] not in ("system", "developer")]
    if len(first) == 1 and first[0] is messages[0]:
        return [first[0] | {"role": "system", "tools": None}, *others]
    texts = [_joined(message["content"]) for message in first]
    return [{"role": "system", "content": "\n\n".join(filter(None, texts))}, *others]


def _joined(content: str | list[dict[str, Any]]) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(part["text"] for part in content if "text" in part)


def convert_tool(tool: dict[str, Any]) -> dict[str, Any]:
    """With its keys in one order, and null for those that it lacks."""
    if not isinstance(given := tool.get("function"), dict):
        return tool
    function = {name: given.get(name) for name in ("name", "description", "parameters")}
    if given.get("strict") is not None:
        function["strict"] = given["strict"]
    for holder in (tool, given):
        if holder.get("defer_loading") is not None:
            function["defer_loading"] = holder["defer_loading"]
    converted = {"type": tool.get("type", "function"), "function": function}
    is_deferred = tool.get("defer_loading")
    return converted if is_deferred is None else converted | {"defer_loading": is_deferred}
