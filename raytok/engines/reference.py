"""The engine of last resort: `tokenizers` itself."""

import numpy as np

from raytok.data.documents import Documents
from raytok.data.rows import Rows
from raytok.engines.alignment import COLUMNS, Places
from raytok.engines.decoding import ReferenceDecoder
from raytok.engines.options import EncodeOptions
from raytok.loading.reference import Reference

# `tokenizers` needs over a hundred bytes of memory for each byte of text.
MAX_CALL_BYTES = 1 << 20


class ReferenceEngine:
    kind = name = "reference"
    max_document_bytes = max_call_bytes = MAX_CALL_BYTES
    cut_tables = None

    def __init__(self, reference: Reference) -> None:
        self._reference = reference
        self.decoder = ReferenceDecoder(reference)

    def encode(self, documents: Documents, options: EncodeOptions, fallback: object = None) -> Rows:
        rows = self._reference.encode(documents.strings, options.split_special_tokens)
        return options.finish(Rows.from_lists(rows))

    def align(self, documents: Documents, rows: Rows, *_: bool) -> tuple[Places, list[int]]:
        return np.empty((len(rows.ids), len(COLUMNS)), np.int32), list(range(len(rows)))
