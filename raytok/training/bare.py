"""The ids of some texts, with nothing put around them. A few of the texts may be masked."""

from __future__ import annotations

from collections.abc import Collection, Iterable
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

    def with_inner_tokens_as_text(self, token_ids: Collection[int]) -> tuple[Bare, int]:
        """Encodes those control tokens as text, and counts them. One that stands where the options
        would add it is left."""
        control, spell = self.core.derived(ControlTokens), self.core.reference.token_text
        tokens = {spell(each): each for each in token_ids if spell(each) in control.all}
        starts, stops = self.options.inside_own(self.ids)
        inner = self.ids.between(starts, stops)
        counts = np.sum([inner.count(each) for each in tokens.values()], axis=0)
        if not counts.any():
            return self, 0
        sanitizer = control.sanitizer(control.special.union(tokens))
        hidden = sanitizer.tokens if self.options.split_special_tokens else tokens.keys()
        texts, sanitizers, new = list(self.texts.strings), list(self.sanitizers), {}
        for row in np.flatnonzero(counts).tolist():
            opening = self.ids.ids[self.ids.offsets[row] : starts[row]].tolist()
            ending = self.ids.ids[stops[row] : self.ids.offsets[row + 1]].tolist()
            text = texts[row]
            first, last = _inside(text, map(spell, opening), map(spell, reversed(ending)))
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


def _inside(text: str, opening: Iterable[str], ending_backwards: Iterable[str]) -> tuple[int, int]:
    """Returns where a text starts and stops, without the tokens that it opens and ends with."""
    first, last = 0, len(text)
    for token in opening:
        if token in text[first:]:
            first = text.index(token, first) + len(token)
    for token in ending_backwards:
        if token in text[first:last]:
            last = text.rindex(token, first, last)
    return first, last


def _replaced(rows: Rows, new: dict[int, Ids]) -> Rows:
    return rows.replace(list(new), Rows.concatenate(map(Rows.one, new.values())))
