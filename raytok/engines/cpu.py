"""The CPU engine: fastokens, kept away from the cases where it differs from the reference."""

import re

import fastokens
import numpy as np

from raytok.documents import Documents
from raytok.engines.engine import Encoded, Options, encode_in_runs
from raytok.errors import EngineError
from raytok.spec.reference import Reference, rust_errors_as
from raytok.tokens import Rows

# fastokens takes U+180E for a space in regexes that it has no scanner for, and its scanner for
# the o200k regex does not take U+017F for an s.
DISPUTED_CHARACTERS = "\u180e\u017f"

MAX_CALL_BYTES = 16 << 20


class CpuEngine:
    kind = name = "cpu"
    max_document_bytes = MAX_CALL_BYTES

    def __init__(self, reference: Reference) -> None:
        reference.check_plain_bpe()
        # The reference's own serialisation: given gaps in the added tokens' ids, the two
        # libraries would number them differently.
        changes = {
            "post_processor": None,
            "decoder": None,
            # With no normalizer, fastokens would look for raw and normalized tokens in one pass.
            "normalizer": reference.layout["normalizer"] or {"type": "Sequence", "normalizers": []},
        }
        with rust_errors_as(EngineError, "fastokens cannot load it"):
            self._tokenizer = fastokens.Tokenizer.from_json_str(reference.with_layout(changes))

    def encode(self, documents: Documents, options: Options) -> Encoded:
        return encode_in_runs(self._encode_run, documents, options, MAX_CALL_BYTES)

    def _encode_run(self, documents: Documents, options: Options) -> Encoded:
        texts = documents.strings
        with rust_errors_as(EngineError, "fastokens failed"):
            ids, offsets = self._tokenizer.encode_batch_flat(
                texts, split_special_tokens=options.split_special_tokens
            )
        rows = Rows(np.frombuffer(ids, np.int32), np.frombuffer(offsets, np.int64))
        disputed = _find_disputed(texts)
        return Encoded(
            rows.frame(options.before, options.after),
            disputed,
            ["disputed character"] if disputed else [],
        )


def _find_disputed(texts: list[str]) -> dict[int, list[int]]:
    rows = {
        row
        for row, text in enumerate(texts)
        if not text.isascii()
        for character in DISPUTED_CHARACTERS
        if character in text
    }
    if not rows:
        return {}
    pattern = re.compile("|".join(DISPUTED_CHARACTERS).encode())
    return {row: [found.start() for found in pattern.finditer(texts[row].encode())] for row in rows}
