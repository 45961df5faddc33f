"""Every kind of pipeline that the fast engines accept, on small tokenizers and hard text."""

import numpy as np
import pytest

import raytok
from raytok.compiler import unicode
from raytok.data.documents import Documents
from raytok.engines.options import EncodeOptions
from tests.assets import DEVICES, assert_same, expected, oracle, sample, settings_for, share_of
from tests.hard_text import added_tokens, hard_texts, prose
from tests.small_tokenizers import RECIPES, small

MODELS = [
    *((name, {}) for name in RECIPES),
    ("plain", {"ignore_merges": True}),
    ("whitespace", {"ignore_merges": True}),
    ("replace", {"byte_fallback": False}),
    ("replace", {"byte_fallback": False, "unk_token": None}),
]
every_model = pytest.mark.parametrize(("name", "options"), MODELS, ids=lambda value: str(value))


def check(tokenizer, folder):
    tokens = added_tokens(oracle(folder), 20)
    texts = sample(hard_texts(2500, tokens), 1000) + sample(hard_texts(20, tokens, longest=600), 8)
    for split in (False, True):
        actual = tokenizer.encode_batch(texts, split_special_tokens=split)
        assert_same(actual, expected(folder, texts, split_special_tokens=split), texts)


@every_model
@pytest.mark.parametrize("device", DEVICES)
def test_the_kernels_give_the_reference_ids(name, options, device):
    folder = small(name, **options)
    tokenizer = raytok.Tokenizer.load(folder, "cuda", settings=settings_for(device))
    share = share_of("cuda", tokenizer, lambda: check(tokenizer, folder))
    has_cause_to_fall_back = name in ("nfc", "nfkc") or options.get("byte_fallback") is False
    assert share > (0.05 if has_cause_to_fall_back else 0.999)


@every_model
@pytest.mark.slow
def test_the_cpu_engine_gives_the_reference_ids(name, options):
    folder = small(name, **options)
    tokenizer = raytok.Tokenizer.load(folder, "cpu")
    assert share_of("cpu", tokenizer, lambda: check(tokenizer, folder)) == 1


@pytest.mark.parametrize("name", ["stripping", "prefix space", "prepend, normalized tokens"])
@pytest.mark.parametrize("split", [False, True])
def test_any_ids_can_go_around_long_documents(name, split):
    texts = [prose(3000) + " <s> ", "", "  " + prose(3000, seed=1)]
    cascade = raytok.Tokenizer.load(small(name), "cpu")._core.cascade
    special = oracle(small(name)).token_to_id("<s>")
    for before, after in ((), (special,)), ((special,) * 2, ()), ((7,), (special,)):
        rows = cascade.encode(Documents.of(texts), EncodeOptions(before, after, split))
        wanted = [[*before, *ids, *after] for ids in expected(small(name), texts, False, split)]
        assert_same(rows, wanted, texts)


@pytest.mark.parametrize("name", ["digits", "digits, stripping"])
def test_the_cpu_engine_ends_a_piece_at_every_numeral_and_at_nothing_else(name):
    tokenizer = raytok.Tokenizer.load(small(name), "cpu")
    numeric = np.flatnonzero(unicode.members(unicode.DIGIT) | unicode.members(r"\p{N}"))
    nearby = unicode.text_of(np.unique([numeric - 1, numeric, numeric + 1]))
    texts = [f"a  {c}{c} 1{c}'s <r> {c} <l>\n\n{c}" for c in nearby]
    wanted = expected(small(name), texts)
    share = share_of(
        "cpu", tokenizer, lambda: assert_same(tokenizer.encode_batch(texts), wanted, texts)
    )
    assert share > 0.999
