"""The CPU engine: fastokens, kept away from the cases where it differs from the reference."""

import re
from collections.abc import Collection
from itertools import chain
from typing import Any

import fastokens
import numpy as np

from raytok.compiler.pipeline import flatten
from raytok.documents import Documents
from raytok.engines.digits import Digits
from raytok.engines.engine import Encoded, Options
from raytok.errors import EngineError
from raytok.rows import Rows
from raytok.settings import Settings
from raytok.spec.byte_level import BYTE_CHARACTERS
from raytok.spec.reference import Reference, frame_processor, rust_errors_as

# fastokens takes U+180E for a space in regexes that it has no scanner for, and its scanner for
# the o200k regex does not take U+017F for an s.
DISPUTED_CHARACTERS = "\u180e\u017f"
# Its scanners for the regexes of Llama 3 and Qwen get both right, so text need not be searched.
_UNDISPUTED_REGEXES = [
    rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{digits}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    for digits in (r"\p{N}{1,3}", r"\p{N}")
]

MAX_CALL_BYTES = 16 << 20
_LONG_DOCUMENT_BYTES = 1024


class CpuEngine:
    kind = name = "cpu"
    max_document_bytes = max_call_bytes = MAX_CALL_BYTES

    def __init__(self, reference: Reference, settings: Settings) -> None:
        reference.check_plain_bpe()
        self._frame = reference.frame()
        self._undisputed = _has_undisputed_scanner(reference.layout)
        # It gets the reference's own serialisation: given gaps in the added tokens' ids, the two
        # libraries would number them differently. It takes only one form of post-processor.
        changes = {"post_processor": frame_processor(*self._frame), "decoder": None}
        if len({token["normalized"] for token in reference.layout["added_tokens"]}) > 1:
            # With no normalizer, fastokens would look for both kinds of token in one pass.
            nothing = {"type": "Sequence", "normalizers": []}
            changes["normalizer"] = reference.layout["normalizer"] or nothing
        self._tokenless = _bytes_without_a_token(reference)
        self._digits = Digits.of(reference, settings)
        changes |= self._digits.changes if self._digits else {}
        with rust_errors_as(EngineError, "fastokens cannot load it"):
            self._tokenizer = fastokens.Tokenizer.from_json_str(reference.with_layout(changes))
        self._spellings = self._spell(reference.layout["added_tokens"])

    def encode(self, documents: Documents, options: Options) -> Encoded:
        texts = documents.strings
        unfinished = {} if self._undisputed else _find_disputed(texts)
        reasons = ["disputed character"] if unfinished else []
        are_long = documents.nbytes >= len(texts) * _LONG_DOCUMENT_BYTES
        try:
            return Encoded(self._encode_framed(texts, options, are_long), unfinished, reasons)
        except EngineError:
            # The reference drops a byte that has no token. fastokens may refuse the whole batch.
            if not (lacking := _find(self._tokenless, texts, range(len(texts)))):
                raise
        rest = ["" if row in lacking else text for row, text in enumerate(texts)]
        for row, places in lacking.items():
            unfinished[row] = sorted(places + unfinished.get(row, []))
        rows = self._encode_framed(rest, options, are_long)
        return Encoded(rows, unfinished, [*reasons, "no token"])

    def _encode_framed(self, texts: list[str], options: Options, are_long: bool) -> Rows:
        frame, split = (options.before, options.after), options.split_special_tokens
        if frame in (self._frame, ((), ())):
            return self._encode(texts, frame == self._frame, split)
        if split or not are_long or not self._spellings.keys() >= {*chain(*frame)}:
            return self._encode(texts, False, split).frame(*frame)
        # Spelled out as documents of their own, the frame's ids land in place without a copy.
        head, tail = ([self._spellings[token] for token in ids] for ids in frame)
        rows = self._encode([part for text in texts for part in (*head, text, *tail)])
        return Rows(rows.ids, rows.offsets[:: len(head) + 1 + len(tail)].copy())

    def _encode(self, texts: list[str], framed: bool = False, split: bool = False) -> Rows:
        divided = self._digits.divide(texts) if self._digits else []
        if len(parts := list(chain.from_iterable(divided))) <= len(texts):
            return self._call(texts, framed, split)
        rows = self._call(parts, False, split).join(list(map(len, divided)))
        return rows.frame(*self._frame) if framed else rows

    def _call(self, texts: list[str], framed: bool, split: bool) -> Rows:
        with rust_errors_as(EngineError, "fastokens failed"):
            ids, offsets = self._tokenizer.encode_batch_flat(texts, framed, split)
        return Rows(np.frombuffer(ids, np.int32), np.frombuffer(offsets, np.int64))

    def _spell(self, added_tokens: list[dict[str, Any]]) -> dict[int, str]:
        """The text of each special token that, alone, encodes to just that token."""
        texts = {token["id"]: token["content"] for token in added_tokens if token["special"]}
        rows = zip(texts.items(), self._encode(list(texts.values())), strict=True)
        return {token: text for (token, text), ids in rows if ids.tolist() == [token]}


def _bytes_without_a_token(reference: Reference) -> list[bytes]:
    if all(step["type"] != "ByteLevel" for step in flatten(reference.layout["pre_tokenizer"])):
        return []
    return [bytes([b]) for b, c in enumerate(BYTE_CHARACTERS) if reference.token_id(c) is None]


def _has_undisputed_scanner(layout: dict[str, Any]) -> bool:
    match flatten(layout["pre_tokenizer"]):
        case [
            {"pattern": {"Regex": regex}, "behavior": "Isolated", "invert": False},
            {"type": "ByteLevel", "use_regex": False, "add_prefix_space": False},
        ]:
            return regex in _UNDISPUTED_REGEXES
    return False


def _find_disputed(texts: list[str]) -> dict[int, list[int]]:
    rows = {
        row
        for row, text in enumerate(texts)
        if not text.isascii()
        for character in DISPUTED_CHARACTERS
        if character in text
    }
    return _find([character.encode() for character in DISPUTED_CHARACTERS], texts, rows)


def _find(needles: list[bytes], texts: list[str], rows: Collection[int]) -> dict[int, list[int]]:
    """The rows that hold any, each with the bytes where they start."""
    if not needles or not rows:
        return {}
    pattern = re.compile(b"|".join(map(re.escape, needles)))
    places = {row: [m.start() for m in pattern.finditer(texts[row].encode())] for row in rows}
    return {row: starts for row, starts in places.items() if starts}
