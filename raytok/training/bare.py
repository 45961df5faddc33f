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
from raytok.engines.alignment import WORD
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

    def offsets(self) -> NDArray[np.int32]:
        """Where each id starts and stops in its text, in characters."""
        align, split = self.core.cascade.align, self.options.split_special_tokens
        if not any(self.sanitizers):
            return align(self.texts, self.ids, split)[:, :WORD]
        is_plain = np.array([each is None for each in self.sanitizers])
        plain, offsets = np.flatnonzero(is_plain).tolist(), np.empty((len(self.ids.ids), 2), "i4")
        places = align(self.texts.take(plain), self.ids.take(plain), split)
        offsets[is_plain.repeat(np.diff(self.ids.offsets))] = places[:, :WORD]
        for row, sanitizer in enumerate(self.sanitizers):
            if sanitizer:
                found = sanitizer.offsets(self.core, self.texts.strings[row], self.ids.row(row))
                offsets[self.ids.offsets[row] : self.ids.offsets[row + 1]] = found
        return offsets


def _replaced(rows: Rows, new: dict[int, Ids]) -> Rows:
    return rows.replace(list(new), Rows.concatenate(map(Rows.one, new.values())))
