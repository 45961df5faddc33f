"""The engine of last resort: `tokenizers` itself."""

from raytok.documents import Documents
from raytok.engines.engine import Encoded, Options
from raytok.spec.reference import Reference
from raytok.tokens import Rows

# `tokenizers` needs over a hundred bytes of memory for each byte of text.
MAX_CALL_BYTES = 1 << 20


class ReferenceEngine:
    kind = name = "reference"
    max_document_bytes = MAX_CALL_BYTES

    def __init__(self, reference: Reference) -> None:
        self._reference = reference

    def encode(self, documents: Documents, options: Options) -> Encoded:
        texts, split = documents.strings, options.split_special_tokens
        batches = [
            Rows.from_lists(self._reference.encode(texts[start:stop], split))
            for start, stop in documents.runs(MAX_CALL_BYTES)
        ]
        return Encoded(Rows.concatenate(batches).frame(options.before, options.after))
