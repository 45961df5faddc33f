"""The interface of a decoder, and the one that asks the reference."""

import codecs
import re
from typing import Any, Protocol

import numpy as np

from raytok.data.documents import Documents
from raytok.data.rows import Rows
from raytok.engines.streams import WindowStream, is_concatenation
from raytok.errors import InputError
from raytok.forks import lazy
from raytok.loading.byte_level import bytes_of
from raytok.loading.reference import Reference, flatten
from raytok.tokens import Ids, as_ids

FALLBACK_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2}|\+[0-9A-Fa-f])>")  # as Rust parses a number


class Stream(Protocol):
    def put(self, ids: Any) -> str:
        """The text that these complete. An unknown id is refused with no effect."""

    def finish(self) -> str: ...


class Decoder(Protocol):
    """Raises `InputError` for an id that has no token."""

    @property
    def skipped_ids(self) -> Ids:
        """Those that `skip_special_tokens` leaves out."""

    def decode(self, ids: Any, skip_special_tokens: bool) -> str: ...

    def decode_rows(self, rows: Rows, skip_special_tokens: bool) -> Documents: ...

    def stream(self, skip_special_tokens: bool) -> Stream: ...


class ReferenceDecoder:
    def __init__(self, reference: Reference) -> None:
        self.reference = reference
        self._kinds = {decoder["type"] for decoder in flatten(reference.layout["decoder"])}
        self._spellings: dict[int, bytes] = {}

    @lazy
    def skipped_ids(self) -> Ids:
        return np.array(self.reference.skipped_ids(), np.int32)

    def decode(self, ids: Any, skip_special_tokens: bool = False) -> str:
        return self.reference.decode(as_ids(ids), skip_special_tokens)

    def decode_rows(self, rows: Rows, skip_special_tokens: bool) -> Documents:
        texts: list[str] = []
        try:
            texts.extend(self.decode(ids, skip_special_tokens) for ids in rows)
        except InputError as error:
            raise InputError(f"item {len(texts)}: {error}") from None
        return Documents.of(texts)

    def stream(self, skip_special_tokens: bool) -> Stream:
        if is_concatenation(self.reference):
            return _ReferenceStream(self, skip_special_tokens)
        return WindowStream(self.reference, self.skipped_ids[: None if skip_special_tokens else 0])

    def later(self, token_id: int) -> bytes:
        """The bytes that a token adds to a text that has begun."""
        if token_id not in self._spellings:
            self._spellings[token_id] = self._raw_bytes(token_id) or self._after_another(token_id)
        return self._spellings[token_id]

    def first(self, token_id: int) -> bytes:
        """Decoders treat a text's first token apart: most drop its space."""
        text = self.decode([token_id])
        return self.later(token_id) if "\ufffd" in text else text.encode()

    def _raw_bytes(self, token_id: int) -> bytes | None:
        """For a token that may be only part of a character."""
        token = self.reference.token_text(token_id)
        if "ByteFallback" in self._kinds and (found := FALLBACK_TOKEN.fullmatch(token)):
            return bytes([int(found[1], 16)])
        return bytes_of(token) if "ByteLevel" in self._kinds else None

    def _after_another(self, token_id: int) -> bytes:
        return self.decode([token_id, token_id])[len(self.decode([token_id])) :].encode()


class _ReferenceStream:
    def __init__(self, decoder: ReferenceDecoder, skip_special_tokens: bool) -> None:
        self._decoder = decoder
        self._skipped = set(decoder.skipped_ids.tolist() if skip_special_tokens else ())
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._started = False

    def put(self, ids: Any) -> str:
        array = as_ids([ids] if isinstance(ids, int | np.integer) else ids)
        self._decoder.reference.check_ids(array)
        tokens = [token for token in array.tolist() if token not in self._skipped]
        pieces = list(map(self._decoder.later, tokens))
        if tokens and not self._started:
            pieces[0], self._started = self._decoder.first(tokens[0]), True
        return self._utf8.decode(b"".join(pieces))

    def finish(self) -> str:
        return self._utf8.decode(b"", final=True)
