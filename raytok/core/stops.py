"""Ends a stream of text before the first of some stop strings."""

from collections.abc import Iterable
from itertools import compress
from typing import Any

from raytok.errors import SettingsError


class Stops:
    """The first is the one that ends first, so it does not matter how the text is divided."""

    def __init__(self, given: str | Iterable[str]) -> None:
        self._strings: tuple[Any, ...] = (
            tuple(given) if isinstance(given, list | tuple | set) else (given,)
        )
        if not all(isinstance(string, str) and string for string in self._strings):
            raise SettingsError(f"stop is {given!r:.60}; expected strings that are not empty")
        self._held, self._shown = "", b""
        """With a flag for each character."""
        self.found: str | None = None

    def put(self, piece: str, is_final: bool = False, is_shown: bool = True) -> str:
        """The text that is sure to come before any of them. What is not shown can only match."""
        if self.found:
            return ""
        text, shown = self._held + piece, self._shown + bytes([is_shown]) * len(piece)
        matches = [(at + len(s), at, s) for s in self._strings if (at := text.find(s)) >= 0]
        if matches:
            _, end, self.found = min(matches)
        else:
            end = len(text) if is_final else self._unfinished(text)
        self._held, self._shown = text[end:], shown[end:]
        return "".join(compress(text[:end], shown)) if 0 in shown else text[:end]

    def _unfinished(self, text: str) -> int:
        """Where the longest end of the text starts that one of them begins with."""
        earliest = len(text)
        for string in self._strings:
            at = text.find(string[0], max(len(text) - len(string) + 1, 0), earliest)
            while at >= 0 and not string.startswith(text[at:]):
                at = text.find(string[0], at + 1, earliest)
            earliest = earliest if at < 0 else at
        return earliest
