"""The adapter against transformers."""

import copy
import itertools
import pickle
import socket
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import huggingface_hub
import numpy as np
import pytest
import tokenizers
from transformers import AutoTokenizer, TokenizersBackend

from raytok.integrations.transformers import from_pretrained
from tests.assets import HUB, expected, folder, oracle, sample
from tests.hard_text import added_tokens, hard_texts, prose

pytestmark = pytest.mark.slow

TEXTS = ["High water at six.", "", " <s>ebb</s> 🌊", prose(5000)]
SMOLLM2 = HUB["smollm2"]


@cache
def both(name):
    return from_pretrained(HUB[name]), AutoTokenizer.from_pretrained(HUB[name])


def encoded_bytes(tokenizer):
    """By raytok."""
    return sum(tokenizer._compiled.core.metrics()["bytes"].values())


@pytest.mark.parametrize(
    "name", ["smollm2", "llama2", "bert", "t5", *sample(["llama3", "qwen3", "deepseek_v3"], 1)]
)
def test_the_ids_are_the_references_with_and_without_offsets(name):
    ours, texts = (
        from_pretrained(folder(name)),
        ["a  1", *hard_texts(200, added_tokens(oracle(folder(name))))],
    )
    wanted = expected(folder(name), texts)
    assert [ours(text)["input_ids"] for text in texts] == wanted
    assert ours(texts)["input_ids"] == wanted
    assert ours(texts, return_offsets_mapping=True)["input_ids"] == wanted
    assert encoded_bytes(ours) >= len("".join(texts).encode())


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    ("options", "is_ours"),
    [
        ({}, True),
        ({"add_special_tokens": False, "truncation": False, "max_length": None}, True),
        ({"truncation": True}, True),
        ({"truncation": True, "max_length": 5}, True),
        ({"truncation": True, "max_length": 3, "add_special_tokens": False}, True),
        ({"max_length": 5}, True),
        ({"split_special_tokens": True, "return_attention_mask": False}, True),
        ({"truncation": True, "max_length": 2}, True),
        ({"truncation": True, "max_length": 1}, False),
        ({"padding": True}, False),
        ({"return_special_tokens_mask": True, "return_length": True}, False),
        ({"return_token_type_ids": True}, True),
    ],
    ids=str,
)
def test_a_call_returns_what_transformers_returns(options, is_ours, side):
    ours, theirs = both("roberta")
    ours.truncation_side = theirs.truncation_side = side
    before = encoded_bytes(ours)
    for text in (*TEXTS, TEXTS, tuple(TEXTS)):
        assert dict(ours(text, **options)) == dict(theirs(text, **options))
    assert ours.encode(TEXTS[0], **options) == theirs.encode(TEXTS[0], **options)
    assert (encoded_bytes(ours) > before) == is_ours


@pytest.mark.parametrize("name", ["bert", "t5"])
def test_wordpiece_and_unigram_give_transformers_fields(name):
    ours, theirs = both(name)
    before = encoded_bytes(ours)
    assert dict(ours(TEXTS)) == dict(theirs(TEXTS)) and encoded_bytes(ours) > before


def test_token_types_other_than_zero_are_left_to_transformers():
    ours, theirs = copy.deepcopy(both("bert"))
    for each in (ours, theirs):
        each.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            "$A:0 [CLS]:2", special_tokens=[("[CLS]", 101)]
        )
    assert dict(ours(TEXTS[0])) == dict(theirs(TEXTS[0]))


@pytest.mark.parametrize("name", HUB)
def test_decoding_is_native_and_gives_transformers_text(name, monkeypatch):
    ours, theirs = both(name)
    rows = theirs([*TEXTS, "It 's six , no ?"])["input_ids"]
    for skips, cleans in itertools.product([False, True], [None, False, True]):
        options = {"skip_special_tokens": skips, "clean_up_tokenization_spaces": cleans}
        for ids in (rows, rows[0], np.array(rows[2]), rows[0][1], [*rows[0], 10**6], []):
            assert ours.decode(ids, **options) == theirs.decode(ids, **options)
    wanted = theirs.batch_decode(rows, clean_up_tokenization_spaces=False)
    monkeypatch.setattr(TokenizersBackend, "_decode", None)
    assert ours.batch_decode(rows, clean_up_tokenization_spaces=False) == wanted


def test_everything_else_works_as_before(tmp_path):
    ours, theirs = both("roberta")
    assert isinstance(ours, type(theirs))
    for use in [
        lambda t: dict(t("High", "water")),
        lambda t: dict(t([("High", "water")])),
        lambda t: dict(t(["High", "water"], is_split_into_words=True)),
        lambda t: t(TEXTS[0], return_tensors="np")["input_ids"].tolist(),
        lambda t: (t(TEXTS[0]).word_ids(), t(TEXTS).char_to_token(2, 5), t(TEXTS).tokens(2)),
        lambda t: pickle.loads(pickle.dumps(t(TEXTS[0]))).tokens(),
        lambda t: (t.tokenize(TEXTS[2]), t.decode(t.encode(TEXTS[2])), len(t), t.eos_token_id),
    ]:
        assert use(ours) == use(theirs)
    with pytest.raises(ValueError, match="text input must be"):
        ours([7])
    assert list(map(str, ours.all_special_tokens_extended)) == theirs.all_special_tokens
    ours.save_pretrained(tmp_path)
    assert type(AutoTokenizer.from_pretrained(tmp_path)) is type(theirs)


def test_a_chat_is_rendered_by_transformers_and_encoded_by_raytok(caplog):
    ours, theirs = from_pretrained(SMOLLM2), AutoTokenizer.from_pretrained(SMOLLM2)
    assert "AutoTokenizer gives other ids" in caplog.text
    chat = [{"role": "user", "content": "When is high water?"}]
    assert ours.apply_chat_template(chat) == theirs.apply_chat_template(chat)
    assert encoded_bytes(ours) == len(theirs.apply_chat_template(chat, tokenize=False))


def test_copies_and_pickles_encode_with_raytok_from_many_threads():
    ours, _ = both("gpt2")
    texts = [prose(3000, seed % 5) + str(seed) for seed in range(40)]
    copies = copy.copy(ours), copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))
    for tokenizer in copies:
        with ThreadPoolExecutor(4) as threads:
            assert list(threads.map(tokenizer.encode, texts)) == expected(folder("gpt2"), texts)
        assert encoded_bytes(tokenizer)
    assert copies[1]._compiled.core is ours._compiled.core


def test_a_tokenizer_that_is_changed_is_compiled_again():
    ours, theirs = from_pretrained(HUB["gpt2"]), AutoTokenizer.from_pretrained(HUB["gpt2"])
    shallow, deep, text = copy.copy(ours), copy.deepcopy(ours), "The <tide> comes in"
    for change in [
        lambda t: t.add_special_tokens({"extra_special_tokens": ["<tide>", "ome"]}),
        lambda t: t.backend_tokenizer.add_tokens(["The <"]),
        lambda t: setattr(t, "add_bos_token", True),
        lambda t: setattr(t.backend_tokenizer, "normalizer", tokenizers.normalizers.NFKC()),
        lambda t: setattr(t.backend_tokenizer, "decoder", tokenizers.decoders.Fuse()),
    ]:
        change(ours), change(theirs)
        assert ours.decode(ids := theirs.encode(text)) == theirs.decode(ids)
        assert ours.encode(text + "ﬁ") == shallow.encode(text + "ﬁ") == theirs.encode(text + "ﬁ")
    assert [deep.encode(text)] == expected(folder("gpt2"), [text])


@pytest.mark.parametrize(
    "options", [{"add_prefix_space": True}, {"pad_token": "<pad>"}, {"sep_token": "ig"}], ids=str
)
def test_options_that_change_the_tokenizer_are_followed(options):
    ours, theirs = (
        f(HUB["gpt2"], **options) for f in (from_pretrained, AutoTokenizer.from_pretrained)
    )
    assert ours.encode("High <pad>") == theirs.encode("High <pad>")


def test_after_add_tokens_the_ids_are_autotokenizers():
    ours, theirs = (f(folder("llama2")) for f in (from_pretrained, AutoTokenizer.from_pretrained))
    for tokenizer in ours, theirs:
        tokenizer.add_tokens(["<tool>"])
    for text in "a<tool>", "<tool> a <tool>b", "<s>a":
        assert ours.encode(text) == theirs.encode(text)
    assert ours.encode("a<tool>")[-1] == 32000


def test_local_files_only_asks_the_hub_nothing(monkeypatch):
    from_pretrained(HUB["gpt2"])
    asked = []
    monkeypatch.setattr(socket, "getaddrinfo", lambda *address, **_: asked.append(address) or [])
    huggingface_hub.close_session()
    assert from_pretrained(HUB["gpt2"], local_files_only=True).encode("Hi") == [17250]
    assert not asked
