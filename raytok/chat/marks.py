"""Ends each text of a chat with a mark that no other text has, to see where a template puts it."""

import re
import secrets
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from raytok.chat.drops import Kind, Loss
from raytok.chat.keys import is_a_note, kind_by_name, said_by_other_keys, said_in_part
from raytok.chat.message import (
    REASONING_FIELDS,
    THINK_END,
    TOOL_ROLES,
    Message,
    Variables,
    fields_of,
    function_of,
    is_parts,
)

SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema")
"""Where a tool describes its arguments."""
SUBSCHEMA_KEYS = ("items", "anyOf", "oneOf", "allOf")
NAMED_SCHEMA_KEYS = ("properties", "$defs")

CALL_IDS = "a1b2c3d4e", "f5g6h7i8j"
"""For the calls in a made-up chat. Mistral's templates insist on nine characters."""

_SECRET = secrets.token_hex(6)

End = Callable[[Any], Any]
"""Returns a copy of a value in which each text ends with a mark."""


def mark(label: object) -> str:
    return f"m{_SECRET}x{label}x"


PRINTED = mark("printed")
"""A key to put in a part. It shows only where a template writes the part out as data."""
_TEXT_MARK = re.compile(mark(r"y\d+"), re.IGNORECASE)


class Mark(NamedTuple):
    text: str
    loss: Loss
    """What it means if the mark is missing."""


def last_mark_end(text: str) -> int | None:
    return max((found.end() for found in _TEXT_MARK.finditer(text)), default=None)


class Marked:
    """A marked copy of a chat that has been read.

    With `first`, only the messages from that one on are marked, and they are numbered from there.
    """

    def __init__(self, variables: Variables, first: int = 0) -> None:
        self.marks: list[Mark] = []
        earlier, own = variables["messages"][:first], variables["messages"][first:]
        messages = [self._message(message, index) for index, message in enumerate(own)]
        self.variables = variables | {"messages": earlier + messages}
        for name, marked in ("tools", self._tool), ("documents", self._document):
            if not first and isinstance(variables.get(name), list | tuple):
                self.variables[name] = [marked(each, n) for n, each in enumerate(variables[name])]

    def missing_from(self, text: str) -> list[Loss]:
        found = {each.lower() for each in _TEXT_MARK.findall(text)}
        return list(dict.fromkeys(each.loss for each in self.marks if each.text not in found))

    def _ender(self, kind: Kind, name: str, index: int | None = None) -> End:
        return partial(self._end, loss=Loss(kind, name, index))

    def _reasoning_ender(self, index: int) -> End:
        return self._ender("reasoning", f"the reasoning of messages[{index}]", index)

    def _end(self, value: Any, loss: Loss) -> Any:
        if isinstance(value, dict):
            return {key: self._end(item, loss) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._end(item, loss) for item in value]
        if not isinstance(value, str) or not value.strip():
            return value
        self.marks.append(Mark(mark(f"y{len(self.marks)}"), loss))
        return value + self.marks[-1].text

    def _message(self, message: Message, index: int) -> dict[str, Any]:
        fields, place = fields_of(message), f"messages[{index}]"
        copy = dict(fields)
        if "content" in message:
            copy["content"] = self._content(message["content"], index, message["role"])
        end = self._reasoning_ender(index)
        thoughts = {repr(fields[name]): fields[name] for name in REASONING_FIELDS if name in fields}
        ended = {key: end(thought) for key, thought in thoughts.items()}  # a copy is not lost
        copy |= {name: ended[repr(fields[name])] for name in REASONING_FIELDS if name in fields}
        if "tool_calls" in message:
            calls = enumerate(message["tool_calls"])
            copy["tool_calls"] = [
                self._call(c, index, f"{place}.tool_calls[{n}]") for n, c in calls
            ]
        if fields.get("function_call"):
            name = f"{place}.function_call"
            copy["function_call"] = self._call(fields["function_call"], index, name)
        for key, kind in said_by_other_keys(message).items():
            end = self._ender(kind, f"{place}.{key!s:.40}", index)
            copy[key] = _without_notes(fields[key], end)
        return copy

    def _content(self, content: Any, index: int, role: str) -> Any:
        place = f"messages[{index}]"
        if is_parts(content, role):
            return [self._part(part, index, role, n) for n, part in enumerate(content)]
        if role == "assistant" and isinstance(content, str) and THINK_END in content:
            *thoughts, answer = content.split(THINK_END)
            end = self._reasoning_ender(index)
            thoughts = [text if text.strip() == "<think>" else end(text) for text in thoughts]
            return THINK_END.join([*thoughts, self._content(answer, index, role)])
        return self._ender(kind_of(role), f"{place}, whose role is {role!r:.40}", index)(content)

    def _part(self, part: dict[str, Any], index: int, role: str, number: int) -> dict[str, Any]:
        copy = dict(part)
        for key in said_in_part(part):
            if key == "text" and type(part[key]) is str:
                copy[key] = self._content(part[key], index, role)
            elif key == "thinking":
                copy[key] = self._reasoning_ender(index)(part[key])
            else:
                name = f"messages[{index}].content[{number}].{key!s:.40}"
                copy[key] = _without_notes(part[key], self._ender(kind_of(role), name, index))
        return copy

    def _call(self, call: Any, index: int, name: str) -> Any:
        end, function = self._ender("tools", name, index), function_of(call)
        if "name" not in function:
            return _without_notes(call, end)
        copy = function | {"name": end(function["name"])}
        end = self._ender("tools", f"the arguments of {name}", index)
        for key, value in function.items():
            if kind_by_name(key):  # `arguments`, or another name for them
                copy[key] = _with_keys(value, end) if value != "{}" else value
        return copy if function is call else call | {"function": copy}

    def _tool(self, tool: Any, number: int) -> Any:
        end, function = self._ender("tools", f"tools[{number}]"), function_of(tool)
        if not function:
            return end(tool)
        copy = function | {k: end(function[k]) for k in ("name", "description") if k in function}
        end = self._ender("tools", f"the parameters of tools[{number}]")
        for key in SCHEMA_KEYS:
            if type(schema := function.get(key)) is dict:
                # Pydantic repeats the tool's description here.
                own = {k: v for k, v in schema.items() if k == "description"}
                copy[key] = _schema({k: v for k, v in schema.items() if k not in own}, end) | own
        return copy if function is tool else tool | {"function": copy}

    def _document(self, document: Any, number: int) -> Any:
        return _without_notes(document, self._ender("messages", f"documents[{number}]"))


def kind_of(role: str) -> Kind:
    return "tools" if role in TOOL_ROLES else "messages"


def _without_notes(value: Any, end: End) -> Any:
    """Marks a value of an unknown form. A template may test its `type`, or leave out its `id`."""
    if isinstance(value, dict):
        return {k: v if is_a_note(k) else _without_notes(v, end) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [_without_notes(item, end) for item in value]
    return end(value)


def _with_keys(value: Any, end: End) -> Any:
    """An argument that is a number can be followed only by its name."""
    if isinstance(value, dict):
        return {end(key): end(item) for key, item in value.items()}
    return end(value)


def _schema(schema: Any, end: End) -> Any:
    """Marks the names, descriptions and choices in a JSON schema, at any depth."""
    if type(schema) is list:
        return [_schema(each, end) for each in schema]
    if type(schema) is not dict:
        return schema
    copy = dict(schema)
    for key, value in schema.items():
        if key in ("description", "enum"):
            copy[key] = end(value)
        elif key in SUBSCHEMA_KEYS:
            copy[key] = _schema(value, end)
        elif key in NAMED_SCHEMA_KEYS and type(value) is dict:
            names = map(end, value) if key == "properties" else value
            copy[key] = dict(zip(names, (_schema(v, end) for v in value.values()), strict=True))
    return copy
