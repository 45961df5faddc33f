"""Copies what a caller gives a template into JSON's types, so that it can reach nothing else."""

import dataclasses
import inspect
import marshal
from collections.abc import Mapping
from typing import Any

import numpy as np
import xxhash

from raytok.data.documents import utf8_size
from raytok.errors import InputError
from raytok.forks import importing

MAX_NESTING = 64
MAX_CHAT_ITEMS = 500_000
"""In all the lists and dicts of a chat. A message with a role and a content makes three."""

_SCALARS = frozenset({str, int, float, bool, type(None)})


class _Fault(Exception):
    """Its path is put together on the way out, so that a good chat pays nothing for paths."""

    path = ""

    def within(self, key: object, in_dict: bool) -> "_Fault":
        self.path = (f".{key}" if in_dict else f"[{key}]") + self.path
        return self

    def as_error(self) -> InputError:
        path = self.path[1:]
        return InputError(f"{path if len(path) <= 60 else path[:60] + '...'} {self.args[0]}")


def plain(variables: dict[str, Any]) -> dict[str, Any]:
    try:
        return dict(_copy(variables, [MAX_CHAT_ITEMS + len(variables)], -1))
    except _Fault as fault:
        raise fault.as_error() from None


def _copy(value: Any, room: list[int], depth: int) -> Any:
    kind = type(value)
    if kind is not dict and kind is not list:
        if kind is tuple:
            return tuple(_copy(list(value), room, depth))
        value = _simplified(value)
        return value if type(value) in _SCALARS else _copy(value, room, depth)
    if depth > MAX_NESTING:
        raise _Fault(f"is nested more than {MAX_NESTING} deep")
    room[0] -= len(value)
    if room[0] < 0:
        raise InputError(f"the chat's lists and dicts have more than {MAX_CHAT_ITEMS} items")
    copy = value.copy()
    is_dict = kind is dict
    for key, item in value.items() if is_dict else enumerate(value):
        if is_dict and type(key) is not str and type(key) not in _SCALARS:
            return _copy({_key(key): item for key, item in value.items()}, room, depth)
        inner = type(item)
        if inner is str or inner in _SCALARS:
            continue
        if inner is dict and len(item) <= room[0] and depth < MAX_NESTING:
            for name, each in item.items():
                if type(each) is not str or type(name) is not str:
                    break
            else:  # as with most messages, there is no need for a call
                copy[key] = item.copy()
                room[0] -= len(item)
                continue
        try:
            copy[key] = _copy(item, room, depth + 1)
        except _Fault as fault:
            raise fault.within(key, is_dict) from None
    return copy


def _key(key: Any) -> Any:
    if type(simple := _simplified(key)) not in _SCALARS:
        raise _Fault(f"has a key that is {type(key).__name__}; expected text")
    return simple


def _simplified(value: Any) -> Any:
    """As an exact built-in type. What it holds is not looked at."""
    if type(value) in _SCALARS:
        return value
    if isinstance(value, np.generic) and type(value.item()) in _SCALARS:
        return value.item()
    for kind, exact in (str, str.__str__), (int, int.__int__), (float, float.__float__):
        if isinstance(value, kind):
            return exact(value)  # type: ignore[arg-type]
    for abstract, container in (Mapping, dict), (list, list), (tuple, tuple):
        if isinstance(value, abstract):
            return container(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if hasattr(value, "model_dump") and not isinstance(value, type):  # Pydantic
        return value.model_dump()
    raise _Fault(f"is {type(value).__name__}; expected something that JSON can hold")


def digest(value: Any) -> int:
    """Hashes a plain copy, without a walk in Python. Version 2 writes equal values alike."""
    return xxhash.xxh3_128_intdigest(marshal.dumps(value, 2))


def text_bytes(variables: dict[str, Any]) -> int:
    """The size in UTF-8 of all the text in a plain copy. Text that has none is an error."""
    try:
        return _measure(variables)
    except _Fault as fault:
        raise fault.as_error() from None


def _measure(value: Any) -> int:
    total, in_dict = 0, type(value) is dict
    for key, item in value.items() if in_dict else enumerate(value):
        try:
            if type(key) is str:
                total += len(key) if key.isascii() else utf8_size(key, "")
            if type(item) is str:
                total += len(item) if item.isascii() else utf8_size(item, "")
            elif type(item) not in _SCALARS:
                total += _measure(item)
        except InputError as error:
            raise _Fault(str(error).strip()).within(ascii(key).strip("'"), in_dict) from None
        except _Fault as fault:
            raise fault.within(key, in_dict) from None
    return total


def with_schemas(tools: Any) -> Any:
    """Each tool that is a Python function becomes the schema that transformers makes of it."""
    if not isinstance(tools, list | tuple):
        return tools
    is_function = inspect.isfunction, inspect.ismethod
    return [_schema(tool) if any(test(tool) for test in is_function) else tool for tool in tools]


def _schema(function: Any) -> Any:
    try:
        with importing:
            from transformers.utils import get_json_schema
        return get_json_schema(function)
    except ModuleNotFoundError:
        cause = 'that needs transformers; install raytok with its extra, ".[transformers]"'
    except Exception as error:  # it has no docstring, say, or no type hints
        cause = str(error)
    raise InputError(f"the function {function.__name__} cannot be made a tool: {cause}")
