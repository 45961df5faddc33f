"""A chat's *shape* is all of it but its text. A template treats chats of one shape alike.

The audit remembers its findings by shape, so whatever decides where `marks.py` puts a mark must be
part of the shape.
"""

import math
from collections.abc import Hashable, Iterator
from itertools import compress, pairwise
from typing import Any

from raytok.chat.keys import said_by_other_keys, said_in_part
from raytok.chat.marks import NAMED_SCHEMA_KEYS, SCHEMA_KEYS, SUBSCHEMA_KEYS
from raytok.chat.memo import Memo
from raytok.chat.message import (
    REASONING_FIELDS,
    THINK_END,
    Message,
    Variables,
    fields_of,
    function_of,
    is_parts,
)
from raytok.chat.plain import digest
from raytok.chat.template import Template

_USUAL_KEYS = frozenset({"role", "content", "tool_calls", "tool_call_id", "name"})
_USUAL_VARIABLES = frozenset({"messages", "tools", "add_generation_prompt"})
_shapes_of_tools: Memo[Hashable] = Memo()


def shape_of(variables: Variables, template: Template, max_exact: float = math.inf) -> Hashable:
    """A chat of over `max_exact` messages is known by which shapes of message follow which."""
    shapes: list[Hashable] = []
    for message in variables["messages"]:
        role, text = message["role"], message.get("content", 0)
        if text is not None and (
            type(text) is not str
            or text.isspace()
            or (role == "assistant" and "<" in text and THINK_END in text)
        ):
            shapes.append(_message_shape(message))
        elif text and len(message) == 2:
            shapes.append(role)
        elif not _USUAL_KEYS.issuperset(message):
            shapes.append(_message_shape(message))
        elif "tool_calls" in message:
            shapes.append((role, text and 1, *message, *map(_call_shape, message["tool_calls"])))
        else:
            shapes.append((role, text and 1, *message))
    count = len(shapes)
    if count > max_exact:
        instructions = shapes.count("system") + shapes.count("developer")
        pairs = frozenset(pairwise(shapes))
        shapes = [*shapes[:2], pairs, instructions, count.bit_length(), *shapes[-3:]]
    tools = variables["tools"]
    shapes.append(
        _shapes_of_tools.get(digest(tools), _tools_shape, tools) if tools else tools is None
    )
    if not _USUAL_VARIABLES.issuperset(variables):
        shapes.append(_variables_shape(variables, template))
    return *shapes, variables["add_generation_prompt"]


def _message_shape(message: Message) -> Hashable:
    fields, role, content = fields_of(message), message["role"], message.get("content")
    if type(content) is str:
        content = _text_shape(content)
    elif is_parts(content, role):
        content = tuple(map(part_shape, content or ()))
    else:
        content = _outline(content)
    thoughts = [fields[name] for name in REASONING_FIELDS if name in fields]
    calls = [*message.get("tool_calls", ()), *filter(None, [fields.get("function_call")])]
    return (
        *(role, content, *compress(fields, fields.values()), *map(_call_shape, calls)),
        *((_outline(thought), thoughts.index(thought)) for thought in thoughts),
        *((key, kind, _outline(fields[key])) for key, kind in said_by_other_keys(message).items()),
    )


def _text_shape(text: str) -> Hashable:
    return tuple(each.strip() in ("", "<think>") for each in text.split(THINK_END, 3))


def part_shape(part: dict[str, Any]) -> Hashable:
    text = part.get("text")
    if type(text) is str and len(part) == 2:
        return str(part["type"]), _text_shape(text)
    said = (_outline(part[key]) for key in said_in_part(part))
    return str(part["type"]), type(text) is str and _text_shape(text), *part, *said


def _call_shape(call: Any) -> Hashable:
    function = function_of(call)
    arguments = function.get("arguments")
    if len(function) == 2 and type(arguments) is dict:
        return function is call, not arguments
    return _outline(call), arguments == "{}"


def _outline(value: Any) -> Hashable:
    """The shape of a value whose form is not known: its keys, and where it has text."""
    if isinstance(value, dict):
        return tuple((key, _outline(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return frozenset(map(_outline, value))
    return bool(value.strip()) if isinstance(value, str) else type(value).__name__


def _tools_shape(tools: Any) -> Hashable:
    if not isinstance(tools, list | tuple):
        return _outline(tools)
    return tuple(map(_tool_shape, tools))


def _tool_shape(tool: Any) -> Hashable:
    function = function_of(tool)
    if not function:
        return _outline(tool)
    places = (place for key in SCHEMA_KEYS for place in _places(function.get(key), key))
    described = (_outline(function.get(key)) for key in ("name", "description"))
    return function is tool, *described, frozenset(places)


def _places(schema: Any, path: str) -> Iterator[str]:
    """Yields the way to each text of a JSON schema, without the names of its properties."""
    if type(schema) is list:
        for each in schema:
            yield from _places(each, path)
    elif type(schema) is dict:
        path = f"{path}:{schema.get('type')!s:.40}"
        yield path
        for key, value in schema.items():
            if key in ("description", "enum"):
                yield f"{path}.{key}={_outline(value)}"
            elif key in SUBSCHEMA_KEYS:
                yield from _places(value, f"{path}.{key}")
            elif key in NAMED_SCHEMA_KEYS and type(value) is dict:
                yield from _places(list(value.values()), f"{path}.{key}")


def _variables_shape(variables: Variables, template: Template) -> Hashable:
    """A template may compare a variable with any value, so each that it reads counts in full."""
    read = template.variables
    shape: list[Hashable] = []
    for name, value in variables.items():
        if name == "documents":
            shape.append((_outline(value), isinstance(value, list | tuple) and len(value) > 1))
        elif name in read and name not in _USUAL_VARIABLES:
            shape.append((name, value if type(value) is bool else digest(value)))
    return tuple(shape)
