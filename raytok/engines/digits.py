"""Spells `Digits` then `ByteLevel` (SmolLM, StarCoder, Granite) so that fastokens runs it fast.

fastokens has a quick scanner for `ByteLevel` alone. All that `Digits` does is to put a hard end on
each side of a numeral, and there are two other ways to get one: ASCII digits become added tokens,
and a text is divided at its other numerals, which are rare.
"""

from __future__ import annotations

import re
import string
from typing import Any

import numpy as np

from raytok.cache import cached
from raytok.compiler import unicode
from raytok.compiler.pipeline import flatten
from raytok.settings import Settings
from raytok.spec.reference import Reference, added_token


class Digits:
    def __init__(self, changes: dict[str, Any], numerals: str) -> None:
        self.changes = changes
        """To the tokenizer's layout."""
        # `re` tests a class quickly only if it is a few ranges outside the basic plane.
        basic = "".join(numeral for numeral in numerals if numeral <= "\uffff")
        self._numeral = re.compile(f"([{basic}\U00010000-\U0010ffff])(?<=[{numerals}])")

    @classmethod
    def of(cls, reference: Reference, settings: Settings) -> Digits | None:
        """None for any other pipeline, and if an added token could reach over a numeral."""
        layout = reference.layout
        match layout["normalizer"], flatten(layout["pre_tokenizer"]):
            case None, [
                {"type": "Digits", "individual_digits": True},
                {"type": "ByteLevel", "add_prefix_space": False} as byte_level,
            ]:
                numerals = cached(settings, "numerals", reference.key, _numerals).decode()
            case _:
                return None
        ids, added = list(map(reference.token_id, string.digits)), layout["added_tokens"]
        if None in ids or any(t["single_word"] or set(t["content"]) & set(numerals) for t in added):
            return None
        digits = [
            added_token(*pair, special=False) for pair in zip(string.digits, ids, strict=True)
        ]
        changes = {"pre_tokenizer": byte_level, "added_tokens": added + digits}
        return cls(changes, numerals.lstrip(string.digits))

    def divide(self, texts: list[str]) -> list[list[str]]:
        return [[text] if text.isascii() else self._numeral.split(text) for text in texts]


def _numerals() -> bytes:
    return unicode.text_of(np.flatnonzero(unicode.members(unicode.DIGIT))).encode()
