"""Remembers what has been found out about chats, within a bound."""

from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

MAX_REMEMBERED = 4096

Value = TypeVar("Value")


class Memo(Generic[Value]):
    """Many threads may use one, with no lock. When it is full, it starts afresh."""

    def __init__(self) -> None:
        self._values: dict[Hashable, Value] = {}

    def get(self, key: Hashable, compute: Callable[..., Value], *arguments: Any) -> Value:
        value = self._values.get(key)
        if value is None:
            if len(self._values) >= MAX_REMEMBERED:
                self._values.clear()
            value = self._values[key] = compute(*arguments)
        return value
