"""Ends a stream of text before the first of some stop strings."""

from collections.abc import Iterable
from typing import Any

from raytok.errors import SettingsError


class Stops:
    """The first is the one that starts first, however the text is divided into pieces."""

    def __init__(self, given: str | Iterable[str]) -> None:
        self._strings: tuple[Any, ...] = (
            tuple(given) if isinstance(given, list | tuple | set) else (given,)
        )
        if not all(isinstance(string, str) and string for string in self._strings):
            raise SettingsError(f"stop is {given!r:.60}; expected strings that are not empty")
        self._held = ""
        self.found: str | None = None

    def put(self, piece: str, is_final: bool = False) -> str:
        """The text that is sure to come before any of them."""
        if self.found:
            return ""
        text = self._held + piece
        matches = [(at, len(s), s) for s in self._strings if (at := text.find(s)) >= 0]
        start, _, string = min(matches, default=(len(text), 0, None))
        unsure = len(text) if is_final else self._unfinished(text)
        if start <= unsure:
            self.found = string
        self._held = text[min(start, unsure) :]
        return text[: min(start, unsure)]

    def _unfinished(self, text: str) -> int:
        """Where the longest end of the text starts that one of them begins with."""
        earliest = len(text)
        for string in self._strings:
            at = text.find(string[0], max(len(text) - len(string) + 1, 0), earliest)
            while at >= 0 and not string.startswith(text[at:]):
                at = text.find(string[0], at + 1, earliest)
            earliest = earliest if at < 0 else at
        return earliest
