"""Ends each text of a chat with a mark that no other text has, to see where a template puts it."""

import secrets
from functools import partial
from typing import Any, NamedTuple

from raytok.chat.template import REASONING_FIELDS, TOOL_ROLES

THINK_END = "</think>"
"""An answer may hold its reasoning itself, before this."""

_SECRET = secrets.token_hex(6)


class Mark(NamedTuple):
    text: str
    kind: str
    """One of `DROPS`."""
    message: int | None
    """Its index."""
    name: str
    """Of what it is on, for a message."""


def mark(label: object) -> str:
    return f"m{_SECRET}x{label}x"


def is_parts(content: Any) -> bool:
    """As opposed to data, such as a tool may return."""
    return isinstance(content, list | tuple) and all(
        isinstance(part, str) or (isinstance(part, dict) and ("type" in part or "text" in part))
        for part in content
    )


def text_of(part: str | dict[str, Any]) -> str | None:
    """None for an image, say."""
    text = part if isinstance(part, str) else part.get("text", part.get("refusal"))
    return text if isinstance(text, str) else None


class Marked:
    """A copy of a chat's variables."""

    def __init__(self, variables: dict[str, Any]) -> None:
        self.marks: list[Mark] = []
        messages = [self._message(each, index) for index, each in enumerate(variables["messages"])]
        self.variables = variables | {"messages": messages}
        if isinstance(tools := variables.get("tools"), list | tuple):
            self.variables["tools"] = [self._tool(each, n) for n, each in enumerate(tools)]
        if isinstance(documents := variables.get("documents"), list | tuple):
            texts = [each.get("text") if isinstance(each, dict) else each for each in documents]
            self.variables["documents"] = [
                each | {"text": ended} if isinstance(each, dict) and ended else ended or each
                for each, ended in zip(
                    documents, self._end(texts, "messages", None, "documents"), strict=True
                )
            ]

    def _end(self, value: Any, kind: str, index: int | None, name: str) -> Any:
        """Each text in a value."""
        if isinstance(value, dict):
            return {key: self._end(item, kind, index, name) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._end(item, kind, index, name) for item in value]
        if not isinstance(value, str) or not value.strip():
            return value
        self.marks.append(Mark(mark(f"y{len(self.marks)}"), kind, index, name))
        return value + self.marks[-1].text

    def _message(self, message: dict[str, Any], index: int) -> dict[str, Any]:
        copy, place = dict(message), f"messages[{index}]"
        if "content" in message:
            copy["content"] = self._content(message["content"], index, message["role"])
        reasoning = [field for field in REASONING_FIELDS if message.get(field)]
        for field in reasoning[:1]:
            ended = self._end(message[field], "reasoning", index, f"the reasoning of {place}")
            copy |= dict.fromkeys(reasoning, ended)
        if isinstance(calls := message.get("tool_calls"), list | tuple):
            copy["tool_calls"] = [
                self._call(call, index, f"{place}.tool_calls[{n}]") for n, call in enumerate(calls)
            ]
        if call := message.get("function_call"):
            copy["function_call"] = self._call(call, index, f"{place}.function_call")
        return copy

    def _content(self, content: Any, index: int, role: str) -> Any:
        place = f"messages[{index}]"
        kind = "tools" if role in TOOL_ROLES else "messages"
        if is_parts(content):
            return [self._part(part, index, role) for part in content]
        if role == "assistant" and isinstance(content, str) and THINK_END in content:
            *thoughts, answer = content.split(THINK_END)
            thoughts = [
                self._end(text, "reasoning", index, f"the reasoning of {place}")
                if text.strip() != "<think>"
                else text
                for text in thoughts
            ]
            return THINK_END.join([*thoughts, self._content(answer, index, role)])
        return self._end(content, kind, index, f"{place}, whose role is {role!r:.40}")

    def _part(self, part: Any, index: int, role: str) -> Any:
        if isinstance(part, str):
            return self._content(part, index, role)
        ended = {f: self._content(part[f], index, role) for f in ("text", "refusal") if f in part}
        if "thinking" in part:
            name = f"the reasoning of messages[{index}]"
            ended["thinking"] = self._end(part["thinking"], "reasoning", index, name)
        return part | ended

    def _call(self, call: Any, index: int, name: str) -> Any:
        if not isinstance(call, dict):
            return self._end(call, "tools", index, name)
        if isinstance(call.get("function"), dict):
            return call | {"function": self._call(call["function"], index, name)}
        ended = {"name": self._end(call["name"], "tools", index, name)} if "name" in call else {}
        end = partial(self._end, kind="tools", index=index, name=f"the arguments of {name}")
        if isinstance(arguments := call.get("arguments"), dict):
            ended["arguments"] = {end(key): end(value) for key, value in arguments.items()}
        elif arguments not in (None, "{}"):
            ended["arguments"] = end(arguments)
        return call | ended

    def _tool(self, tool: Any, number: int) -> Any:
        end = partial(self._end, kind="tools", index=None, name=f"tools[{number}]")
        if not isinstance(tool, dict):
            return end(tool)
        if isinstance(tool.get("function"), dict):
            return tool | {"function": self._tool(tool["function"], number)}
        ended = {key: end(tool[key]) for key in ("name", "description") if key in tool}
        if properties := properties_of(tool):
            end = partial(end, name=f"the parameters of tools[{number}]")
            described = {
                end(key): each | {"description": end(each["description"])}
                if isinstance(each, dict) and "description" in each
                else each
                for key, each in properties.items()
            }
            ended["parameters"] = tool["parameters"] | {"properties": described}
        return tool | ended


def properties_of(function: dict[str, Any]) -> dict[str, Any]:
    match function:
        case {"parameters": {"properties": dict(properties)}}:
            return properties
    return {}
