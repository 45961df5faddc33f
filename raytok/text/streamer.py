"""Turns generated ids into text as they arrive."""

import codecs
import re
from typing import Any

import numpy as np

from raytok.compiler.pipeline import flatten
from raytok.spec.byte_level import BYTE_CHARACTERS
from raytok.spec.reference import Reference
from raytok.tokens import as_ids

_BYTES_BY_CHARACTER = {character: byte for byte, character in enumerate(BYTE_CHARACTERS)}
_FALLBACK_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_MAX_CHARACTER_BYTES = 4


class Spellings:
    """The bytes that each token adds to a text, learned from the reference when first needed."""

    def __init__(self, reference: Reference) -> None:
        self.reference = reference
        self.special = {t["id"] for t in reference.layout["added_tokens"] if t["special"]}
        self._decoders = {decoder["type"] for decoder in flatten(reference.layout["decoder"])}
        self._known: dict[int, bytes] = {}

    def later(self, token_id: int) -> bytes:
        if token_id not in self._known:
            self._known[token_id] = self._raw_bytes(token_id) or self._after_another(token_id)
        return self._known[token_id]

    def first(self, token_id: int) -> bytes:
        """Decoders treat a text's first token apart: most drop its space."""
        text = self._decode(token_id)
        return self.later(token_id) if "\ufffd" in text else text.encode()

    def _raw_bytes(self, token_id: int) -> bytes | None:
        """For a token that may be only part of a character."""
        token = self.reference.token_text(token_id)
        if "ByteLevel" in self._decoders and all(c in _BYTES_BY_CHARACTER for c in token):
            return bytes(_BYTES_BY_CHARACTER[c] for c in token)
        if "ByteFallback" in self._decoders and (found := _FALLBACK_TOKEN.fullmatch(token)):
            return bytes.fromhex(found[1])
        return None

    def _after_another(self, token_id: int) -> bytes:
        return self._decode(token_id, token_id)[len(self._decode(token_id)) :].encode()

    def _decode(self, *ids: int) -> str:
        return self.reference.decode(np.array(ids, np.int32))


class Streamer:
    """What `put` and `finish` return adds up to the text that the ids add to the prompt.

    Bytes that are not UTF-8 become U+FFFD. A token costs the same however many came before.
    """

    def __init__(self, spellings: Spellings, prompt_ids: Any, skip_special_tokens: bool) -> None:
        self._spellings = spellings
        self._skipped = spellings.special if skip_special_tokens else set()
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._started = False
        # Of the prompt, only an unfinished last character matters, and that the text has begun.
        prompt = as_ids(prompt_ids)
        if self._skipped:
            prompt = prompt[~np.isin(prompt, list(self._skipped))]
        self.put(prompt[-_MAX_CHARACTER_BYTES:])

    def put(self, ids: Any) -> str:
        """The text that one id, or several, complete. An unknown id is refused with no effect."""
        array = as_ids([ids] if isinstance(ids, int | np.integer) else ids)
        tokens = [token for token in array.tolist() if token not in self._skipped]
        self._spellings.reference.check_ids(array)
        pieces = list(map(self._spellings.later, tokens))
        if tokens and not self._started:
            pieces[0], self._started = self._spellings.first(tokens[0]), True
        return self._utf8.decode(b"".join(pieces))

    def finish(self) -> str:
        """What is left: U+FFFD if the last character was never completed."""
        return self._utf8.decode(b"", final=True)
