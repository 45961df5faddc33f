"""Decides which control tokens of a chat are sanitised. Requests and jobs both ask here."""

from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from raytok.chat.sanitize import Sanitizer
from raytok.core.core import Core
from raytok.core.prompt import Part, Prompt
from raytok.data.documents import Documents
from raytok.data.rows import Rows, offsets_of
from raytok.engines.options import EncodeOptions, Span
from raytok.tokens import Ids


class Masking(NamedTuple):
    """What a caller's options do to a chat, from its variables to its ids. By default, nothing."""

    core: Core
    sanitizer: Sanitizer | None
    only_special: bool

    @classmethod
    def of(cls, core: Core, sanitize: bool, split_special: bool) -> Self:
        return cls(
            core, core.derived(Sanitizer) if sanitize or split_special else None, not sanitize
        )

    @property
    def is_on(self) -> bool:
        return self.sanitizer is not None

    def mask(self, value: Any) -> Any:
        return self.sanitizer.mask(value, self.only_special) if self.sanitizer else value

    def unescaped(self, text: str, spans: list[Span]) -> tuple[str, list[Span]]:
        if not self.sanitizer or text == (unescaped := self.sanitizer.unescaped)(text):
            return text, spans
        return unescaped(text), [
            (len(unescaped(text[:a])), len(unescaped(text[:b]))) for a, b in spans
        ]

    def parts(self, text: str, split: bool) -> tuple[Part, ...]:
        return tuple(
            self.sanitizer.parts(text, self.core.cascade.cuts, split) if self.sanitizer else [text]
        )

    def checked(self, ids: Ids, text: str, split: bool) -> Ids:
        return self.sanitizer.checked(ids, text, split) if self.sanitizer else ids

    def encode(self, texts: Documents, bare: EncodeOptions) -> Rows:
        if not self.sanitizer:
            return self.core.encode_documents(texts, bare)
        prompts = [
            Prompt(self.parts(text, False), bare, len(text), "chat") for text in texts.strings
        ]
        encoded = zip(self.core.encode_prompts(prompts), texts.strings, strict=True)
        rows = [self.checked(ids, text, False) for ids, text in encoded]
        return Rows(np.concatenate(rows), offsets_of(list(map(len, rows))))

    def restored(self, texts: Documents) -> Documents:
        return (
            Documents(list(map(self.sanitizer.restored, texts.strings)))
            if self.sanitizer
            else texts
        )

    def offsets(self, text: str, split: bool) -> NDArray[np.int64]:
        """Where each id of `encode` starts and stops in the text."""
        if self.sanitizer:
            return self.sanitizer.offsets(text)
        return np.array(self.core.reference.encode_with_offsets(text, split)[1], np.int64).reshape(
            -1, 2
        )
