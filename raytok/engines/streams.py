"""A stream for the decoders whose text is not just each token's own, one after the other."""

import os
from typing import Any

import numpy as np

from raytok.loading.reference import Reference, flatten
from raytok.tokens import Ids, as_ids

_JOINING = ("Fuse", "ByteLevel")
_WORD_EDITS = ("Replace", "Metaspace", "WordPiece")


def is_concatenation(reference: Reference) -> bool:
    """Apart from the first token, and from bytes that only make characters together."""
    kinds = [step["type"] for step in flatten(reference.layout["decoder"])]
    if "ByteLevel" in kinds or "ByteFallback" in kinds:
        return kinds in (["ByteLevel"], ["ByteFallback"])
    return all(kind in _WORD_EDITS for kind in kinds)


class WindowStream:
    """Decodes the latest ids after a few earlier ones, and gives what no later id can change."""

    def __init__(self, reference: Reference, skipped_ids: Ids) -> None:
        self._reference, self._skipped = reference, set(skipped_ids.tolist())
        steps = flatten(reference.layout["decoder"])
        self._kinds = {step["type"] for step in steps}
        self._strip_count = sum(step.get("start", 0) for step in steps)
        self._is_unbounded = _edits_joined_text(steps) or _is_misled_by_a_window(steps)
        self._window: list[int] = []
        self._context_ids = 0
        """The window begins with so many ids whose text has all been given."""
        self._given = 0
        """Characters of the window's text."""

    def begin_after(self, prompt: Ids) -> None:
        self.put(prompt)
        if self._is_unbounded:
            self._given = len(self._decode(self._window))

    def put(self, ids: Any) -> str:
        array = as_ids([ids] if isinstance(ids, int | np.integer) else ids)
        self._reference.check_ids(array)
        self._window += [token for token in array.tolist() if token not in self._skipped]
        if self._is_unbounded or not self._window:
            return ""
        settled = text = self._decode(self._window)
        if "BPEDecoder" in self._kinds:  # it treats the last token apart
            longer = self._decode([*self._window, self._window[-1]])
            settled = os.path.commonprefix([text, longer])  # noqa: RUF071
        settled = settled.rstrip("\ufffd")
        new, self._given = settled[self._given :], max(self._given, len(settled))
        if self._given == len(text):
            self._shorten()
        return new

    def _shorten(self) -> None:
        """The context must outlast whatever a decoder does to the start of a text."""
        context = self._window[self._context_ids :]
        if len(text := self._decode(context)) > self._strip_count and "\ufffd" not in text:
            self._window, self._context_ids, self._given = context, len(context), len(text)

    def finish(self) -> str:
        text = self._decode(self._window)
        new, self._given = text[self._given :], len(text)
        return new

    def _decode(self, ids: list[int]) -> str:
        return self._reference.decode(np.array(ids, np.int32)) if ids else ""


def _edits_joined_text(steps: list[dict[str, Any]]) -> bool:
    """Then a match may span any number of tokens, so nothing is sure before the end."""
    is_joined = False
    for step in steps:
        pattern = step.get("pattern", {}).get("String", "")
        is_local = (
            step["type"] == "Fuse"
            or (step["type"] == "Strip" and not step["stop"])
            or (step["type"] == "Replace" and len(pattern) == 1)
        )
        if is_joined and not is_local:
            return True
        is_joined = is_joined or step["type"] in (*_JOINING, "ByteFallback")
    return False


def _is_misled_by_a_window(steps: list[dict[str, Any]]) -> bool:
    """Some steps treat the first or the last token apart. At a window's edge, CTC would then see
    other repeats, and Strip would panic on a token that has become empty."""
    kinds = [step["type"] for step in steps]
    strips_ends = any(step.get("stop") for step in steps[1:])
    return "CTC" in kinds[1:] or {"CTC", "BPEDecoder"} <= set(kinds) or strips_ends
