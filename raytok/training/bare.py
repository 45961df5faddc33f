"""The ids of some texts, with nothing put around them. A few of the texts may be masked."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from raytok.chat.masking import ControlTokens
from raytok.chat.sanitize import Sanitizer
from raytok.core.core import Core
from raytok.data.documents import Documents
from raytok.data.rows import Rows
from raytok.engines.options import EncodeOptions
from raytok.tokens import Ids


@dataclass(frozen=True)
class Bare:
    core: Core
    texts: Documents
    sanitizers: list[Sanitizer | None]
    options: EncodeOptions
    ids: Rows

    @classmethod
    def of(
        cls,
        core: Core,
        texts: Documents,
        sanitizers: list[Sanitizer | None],
        options: EncodeOptions,
    ) -> Bare:
        ids = core.encode_documents(texts, options.bare)
        if masked := {row: each for row, each in enumerate(sanitizers) if each}:
            ids = _replaced(
                ids, {row: each.encode(core, texts.strings[row]) for row, each in masked.items()}
            )
        return cls(core, texts, sanitizers, options, ids)

    def with_inner_token_as_text(self, token: str) -> tuple[Bare, int]:
        """And how often it was there. One that stands where the options add it is left."""
        tokens, token_id = self.core.derived(ControlTokens), self.core.reference.token_id(token)
        starts, stops = self.options.inside_own(self.ids)
        counts = self.ids.between(starts, stops).count(token_id or 0)
        if token not in tokens.all or not counts.any():
            return self, 0
        sanitizer = tokens.sanitizer(tokens.special | {token})
        hidden = sanitizer.tokens if self.options.split_special_tokens else {token}
        texts, sanitizers, new = list(self.texts.strings), list(self.sanitizers), {}
        for row in np.flatnonzero(counts).tolist():
            text = texts[row]
            opens = starts[row] > self.ids.offsets[row] and text.startswith(token)
            closes = stops[row] < self.ids.offsets[row + 1] and self.ids.row(row)[-1] == token_id
            first, last = len(token) * opens, text.rfind(token) if closes else len(text)
            texts[row] = text[:first] + sanitizer.mask(text[first:last], hidden) + text[last:]
            sanitizers[row], new[row] = sanitizer, sanitizer.encode(self.core, texts[row])
        ids = _replaced(self.ids, new)
        return Bare(self.core, Documents(texts), sanitizers, self.options, ids), int(counts.sum())

    def spelled(self) -> Documents:
        """The texts with their masks taken off."""
        if not any(self.sanitizers):
            return self.texts
        pairs = zip(self.sanitizers, self.texts.strings, strict=True)
        return Documents([each.restored(text) if each else text for each, text in pairs])

    def offsets(self, row: int) -> NDArray[np.int64]:
        """Where each of a row's ids starts and stops in its text. This is slow."""
        text, split = self.texts.strings[row], self.options.split_special_tokens
        if sanitizer := self.sanitizers[row]:
            return sanitizer.offsets(text)
        return np.array(self.core.reference.encode_with_offsets(text, split)[1], np.int64).reshape(
            -1, 2
        )


def _replaced(rows: Rows, new: dict[int, Ids]) -> Rows:
    return rows.replace(list(new), Rows.concatenate(map(Rows.one, new.values())))
