"""The adapter against transformers."""

import copy
import itertools
import json
import pickle
import random
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import huggingface_hub
import numpy as np
import pytest
import tokenizers
from transformers import AutoTokenizer, TokenizersBackend

from raytok.integrations.transformers import adapt, from_pretrained
from tests.assets import ALL, CORPORA, HUB, assert_same, corpus, expected, folder, oracle, sample
from tests.hard_text import added_tokens, hard_texts, prose
from tests.small_tokenizers import small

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
        ({"padding": True}, True),
        ({"return_special_tokens_mask": True, "return_length": True}, True),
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


def random_call(draw, texts):
    size, length = draw.randint(1, 3), draw.choice([16, 24, 64])
    first, second = (draw.choices(texts, k=size) for _ in range(2))
    shapes = (
        first[:1],
        [first],
        [first[0], second[0]],
        [first, second],
        [[*zip(first, second, strict=True)]],
    )
    flags = "token_type_ids attention_mask special_tokens_mask offsets_mapping length"
    flags += " overflowing_tokens"
    return draw.choice(shapes), {
        "add_special_tokens": draw.random() < 0.8,
        "padding": draw.choice([False, True, "max_length"]),
        "padding_side": draw.choice([None, "left"]),
        "pad_to_multiple_of": draw.choice([None, 8]),
        "truncation": draw.choice([False, True, True, "only_first", "only_second"]),
        "max_length": length,
        "stride": draw.choice([0, 0, 2]),
        "return_tensors": draw.choice([None, "np"]),
        **{f"return_{flag}": draw.random() < 0.5 for flag in flags.split() if draw.random() < 0.7},
    }


def outcome(tokenizer, arguments, options):
    try:
        batch = tokenizer(*arguments, **options)
    except BaseException as error:  # `tokenizers` panics, too
        return type(error).__name__
    rows = range(len(batch.encodings))
    fields = [(k, v.dtype, v.tolist()) if hasattr(v, "dtype") else (k, v) for k, v in batch.items()]
    aligned = [(batch.word_ids(n), batch.sequence_ids(n), batch.char_to_token(n, 3)) for n in rows]
    return repr(fields), aligned, batch.n_sequences, batch.is_fast


@pytest.mark.filterwarnings("ignore:.*max_length. is ignored")
@pytest.mark.parametrize("name", ["bert", "roberta", "t5", "gpt2"])
def test_padding_pairs_windows_and_alignments_are_raytoks_and_equal_transformers(name):
    ours, theirs = copy.deepcopy(both(name))
    ours.pad_token = theirs.pad_token = theirs.pad_token or theirs.eos_token
    draw, texts = random.Random(0), hard_texts(100, added_tokens(oracle(folder(name)), 3))
    calls, by_raytok = 150, 0
    for _ in range(calls):
        ours.truncation_side = theirs.truncation_side = draw.choice(["left", "right"])
        arguments, options = random_call(draw, texts)
        wanted, before = outcome(theirs, arguments, options), encoded_bytes(ours)
        if wanted != "PanicException" or options.get("return_overflowing_tokens"):
            assert outcome(ours, arguments, options) == wanted, (arguments, options)
        by_raytok += encoded_bytes(ours) > before
    assert by_raytok > calls / 3  # the rest are refused, or too short to pay with T5


def test_words_and_sequences_need_no_call_to_transformers(monkeypatch):
    ours, theirs = both("bert")
    call = ["When?"], [TEXTS[3]]
    options = {"truncation": "only_second", "max_length": 64, "return_overflowing_tokens": True}
    wanted = theirs(*call, **options)
    monkeypatch.setattr(TokenizersBackend, "_encode_plus", None)
    batch = ours(*call, **options)
    assert (batch.word_ids(2), batch.sequence_ids(2)) == (
        wanted.word_ids(2),
        wanted.sequence_ids(2),
    )


def test_encodings_are_those_of_the_call_whatever_has_changed_since():
    batches = []
    for tokenizer in copy.deepcopy(both("bert")):
        texts = ["High water at six.", "Low"]
        batches.append(tokenizer(texts, padding=True, truncation=True, max_length=5))
        tokenizer.padding_side = tokenizer.truncation_side = "left"
        tokenizer.add_tokens(["high water"])
        texts.reverse()
    assert [[row.tokens for row in batch.encodings] for batch in batches[:1]] == [
        [row.tokens for row in batches[1].encodings]
    ]


def test_a_pipeline_that_comes_back_is_not_compiled_again():
    ours, cores = copy.deepcopy(both("gpt2")[0]), []
    for adds in (True, False, True):
        ours.add_bos_token = adds
        assert ours.encode("Hi") == [50256] * adds + [17250]
        cores.append(ours._compiled.core)
    assert cores[0] is cores[2]


def test_a_patched_autotokenizer_runs_on_raytok_and_changes_no_id():
    program = """
import sys, raytok
from transformers import AutoTokenizer
plain = AutoTokenizer.from_pretrained(sys.argv[1])
raytok.patch_transformers(), raytok.patch_transformers()
patched = AutoTokenizer.from_pretrained(sys.argv[1])
assert isinstance(patched, type(plain)) and patched.encode("a  1") == plain.encode("a  1")
assert patched._compiled.core.metrics()["bytes"]["cpu"] == 4
from raytok.integrations.transformers import from_pretrained
print(from_pretrained(sys.argv[1]).encode("a  1"))
"""
    printed = subprocess.check_output([sys.executable, "-c", program, SMOLLM2], text=True)
    assert printed.strip() == str(expected(folder("smollm2"), ["a  1"])[0])


def adapted_and_plain(source, **options):
    """As `patch_transformers` and the plugins leave a tokenizer, and as it was."""
    ours, theirs = (AutoTokenizer.from_pretrained(source, **options) for _ in range(2))
    adapt(ours)
    return ours, theirs


@pytest.mark.parametrize("name", sorted({"t5", "bert", "gpt2", "llama2", *sample(ALL, 0)}))
def test_adapting_changes_no_id_of_the_corpora(name):
    ours, theirs = adapted_and_plain(folder(name))
    texts = ["-------", *(text for each in CORPORA for text in corpus(each))]
    assert_same(ours(texts)["input_ids"], theirs(texts)["input_ids"], texts)
    assert encoded_bytes(ours) == len("".join(texts).encode())


NEAR_TIES = [character * count for character in "-=*. " for count in range(1, 60)]


def test_unigram_scores_that_tokenizers_would_misread_are_followed_in_every_copy():
    ours, theirs = adapted_and_plain(HUB["t5"])
    assert theirs(NEAR_TIES)["input_ids"] != expected(folder("t5"), NEAR_TIES)
    for copied in copy.copy, copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each)):
        assert copied(ours)(NEAR_TIES)["input_ids"] == copied(theirs)(NEAR_TIES)["input_ids"]
    batch, wanted = ours(NEAR_TIES), theirs(NEAR_TIES)["input_ids"]
    ours.add_tokens(["--"])
    assert [row.ids for row in batch.encodings] == wanted


def test_unigram_has_the_files_scores_until_tokens_are_added_and_then_autotokenizers():
    ours, theirs = from_pretrained(HUB["t5"]), AutoTokenizer.from_pretrained(HUB["t5"])
    assert ours(NEAR_TIES)["input_ids"] == expected(folder("t5"), NEAR_TIES)
    for tokenizer in ours, theirs:
        tokenizer.add_tokens(["<tool>"])
    assert ours(NEAR_TIES)["input_ids"] == theirs(NEAR_TIES)["input_ids"]


def test_a_class_with_remote_code_is_saved_as_without_the_adapter(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "m"))
    source = shutil.copytree(small("plain"), tmp_path / "source")
    (source / "tokenization_tide.py").write_text(
        "from transformers import TokenizersBackend\nclass TideTokenizer(TokenizersBackend): pass"
    )
    auto_map = {"AutoTokenizer": [None, "tokenization_tide.TideTokenizer"]}
    config = {"auto_map": auto_map, "tokenizer_class": "TideTokenizer"}
    (source / "tokenizer_config.json").write_text(json.dumps(config))
    ours, theirs = adapted_and_plain(source, trust_remote_code=True)
    assert type(ours).__module__ == type(theirs).__module__

    def saved(tokenizer, name):
        tokenizer.save_pretrained(tmp_path / name)
        return {file.name: file.read_bytes() for file in (tmp_path / name).iterdir()}

    files = saved(ours, "ours")
    assert files == saved(theirs, "theirs") and "tokenization_tide.py" in files
    again = AutoTokenizer.from_pretrained(tmp_path / "ours", trust_remote_code=True)
    assert again.encode(TEXTS[0]) == pickle.loads(pickle.dumps(ours)).encode(TEXTS[0])


@pytest.mark.parametrize("name", ["bert", "t5"])
def test_wordpiece_and_unigram_give_transformers_fields(name):
    ours, theirs = both(name)
    before = encoded_bytes(ours)
    assert dict(ours(TEXTS)) == dict(theirs(TEXTS)) and encoded_bytes(ours) > before


def test_token_types_follow_the_template():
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
    assert type(ours).from_pretrained(tmp_path).encode(TEXTS[0]) == theirs.encode(TEXTS[0])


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
