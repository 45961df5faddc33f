"""`.ci/torch` runs these."""

import numpy as np
import pytest

import raytok
from raytok.integrations import transformers as adapter
from tests.hard_text import hard_texts, prose

library = pytest.importorskip("sentence_transformers")
pytestmark = pytest.mark.slow

TEXTS = [*hard_texts(40), prose(50_000)]


@pytest.mark.parametrize(
    ("kind", "model", "method", "inputs"),
    [
        ("SentenceTransformer", "sentence-transformers/all-MiniLM-L6-v2", "encode", TEXTS),
        (
            "CrossEncoder",
            "cross-encoder/ms-marco-MiniLM-L6-v2",
            "predict",
            [("When?", t) for t in TEXTS],
        ),
    ],
    ids=["embeddings", "scores"],
)
def test_a_patched_model_gives_equal_results(kind, model, method, inputs, monkeypatch):
    plain = getattr(library, kind)(model, device="cpu")
    monkeypatch.setattr(
        adapter.AutoTokenizer, "from_pretrained", vars(adapter.AutoTokenizer)["from_pretrained"]
    )
    adapter.patch.cache_clear()
    raytok.patch_transformers()
    patched = getattr(library, kind)(model, device="cpu")
    assert np.array_equal(getattr(patched, method)(inputs), getattr(plain, method)(inputs))
    assert patched.tokenizer._compiled.core.metrics()["bytes"]["cpu"] > 1000
    assert not hasattr(plain.tokenizer, "_compiled")
