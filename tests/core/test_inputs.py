"""Offsets, pairs, windows and padding on real tokenizers, against the reference."""

import json
import random
import shutil

import numpy as np
import pyarrow as pa
import pytest

import raytok
from raytok import InputError, SettingsError
from tests.assets import ALL, CORPORA, corpus, expected, folder, loaded, oracle
from tests.hard_text import added_tokens, hard_texts, prose
from tests.model_inputs import as_lists, check_offsets, check_random_calls, expected_inputs
from tests.small_tokenizers import edited, small

USUAL = {
    **dict.fromkeys(("max_length", "pad_to_multiple_of", "stride")),
    **dict.fromkeys(("offsets", "split_special_tokens"), False),
    **dict.fromkeys(("padding_side", "truncation_side"), "right"),
    "truncation": "longest_first",
    "padding": "longest",
    "add_special_tokens": True,
}


def with_config(source, target, **config):
    shutil.copy(source / "tokenizer.json", target)
    (target / "tokenizer_config.json").write_text(json.dumps(config))
    return target


def padding(name, tmp_path, engine="cpu"):
    """One that has a pad token, whether or not the model has."""
    (tmp_path / "config.json").write_text('{"pad_token_id": 0}')
    return raytok.Tokenizer.load(with_config(folder(name), tmp_path), engine)


@pytest.mark.parametrize("name", ALL)
def test_offsets_words_pairs_and_windows_are_the_references(name, tmp_path):
    tokenizer, reference = padding(name, tmp_path), oracle(folder(name))
    real = [text[:1500] for each in CORPORA for text in corpus(each)[:15]]
    check_offsets(tokenizer, reference, real)
    assert not tokenizer.metrics()["fallbacks"]
    check_offsets(tokenizer, reference, hard := hard_texts(200, added_tokens(reference)))
    assert check_random_calls(tokenizer, reference, hard + real[::9], random.Random(0), 60) > 30


@pytest.mark.parametrize("engine", ["reference", pytest.param("cuda", marks=pytest.mark.slow)])
def test_the_other_engines_give_the_same(engine, tmp_path, monkeypatch):
    monkeypatch.setenv("RAYTOK_CUDA_EMULATOR", "1")
    tokenizer, reference = padding("roberta", tmp_path, engine), oracle(folder("roberta"))
    check_offsets(tokenizer, reference, hard := hard_texts(20, added_tokens(reference)))
    assert check_random_calls(tokenizer, reference, hard, random.Random(0), 20) > 10


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("name", ["bert", "roberta", "t5", "llama2"])
def test_truncating_a_long_document_encodes_only_the_end_that_is_kept(name, side, tmp_path):
    tokenizer, reference = padding(name, tmp_path), oracle(folder(name))
    long, cut = "é " + prose(100_000), {"max_length": 64, "truncation_side": side}
    # A run of blanks has few ids, so the first end that is tried is too short.
    texts = [long, "short", "a" + " " * 900 + long + " " * 900 + "z"]
    wanted = expected_inputs(reference, tokenizer.pad_id, texts, None, USUAL | cut)
    rows = [
        np.compress(*each).tolist()
        for each in zip(wanted["attention_mask"], wanted["input_ids"], strict=True)
    ]
    for batch in texts, pa.array(texts):
        assert tokenizer.encode_batch(batch, **cut).to_pylist() == rows
    assert [tokenizer.encode(text, **cut) for text in texts] == rows
    for offsets in {False, side == "right"}:
        for pairs in None, ["a query"] * 3:
            options = USUAL | cut | {"offsets": offsets}
            ours = as_lists(tokenizer.encode_padded(texts, pairs, **options))
            assert ours == expected_inputs(reference, tokenizer.pad_id, texts, pairs, options)
    assert sum(tokenizer.metrics()["bytes"].values()) < len(long)


@pytest.mark.parametrize("way", [1, -1])
def test_of_two_long_texts_the_one_with_more_ids_keeps_the_odd_one(way):
    texts = [["a " * 4000], ["understanding " * 3900]][::way]
    wanted = expected_inputs(oracle(folder("bert")), 0, *texts, USUAL | {"max_length": 512})
    ours = loaded("bert").encode_batch(texts[0], pairs=texts[1], max_length=512)
    assert ours.to_pylist() == wanted["input_ids"]


def test_arrays_are_int64_and_an_empty_batch_has_no_rows():
    batch = loaded("bert").encode_padded(["High water", ""], max_length=8, stride=1, offsets=True)
    assert {name: (each.dtype, each.shape) for name, each in batch.items()} == {
        **dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), (np.int64, (2, 4))),
        "offset_mapping": (np.int64, (2, 4, 2)),
        "overflow_to_sample_mapping": (np.int64, (2,)),
    }
    batch = loaded("bert").encode_padded([], [], max_length=8, stride=1, offsets=True)
    assert [len(each) for each in batch.values()] == [0] * 5
    assert loaded("bert").encode_batch([], pairs=[]).to_pylist() == []


def test_the_named_tokens_and_the_padding_side_follow_the_files(tmp_path):
    def named(tokenizer):
        return tokenizer.bos_id, tokenizer.eos_id, tokenizer.pad_id

    assert named(loaded("bert")) == (None, None, oracle(folder("bert")).token_to_id("[PAD]"))
    (tmp_path / "config.json").write_text(
        '{"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": -1}'
    )
    source = with_config(small("plain"), tmp_path, bos_token=None)
    assert named(raytok.Tokenizer.load(source)) == (None, 2, None)
    ids = list(map(oracle(small("plain")).token_to_id, ["<s>", "</s>", "<think>"]))
    config = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": {"content": "<think>"}}
    source = with_config(small("plain"), tmp_path, padding_side="left", **config)
    tokenizer = raytok.Tokenizer.load(source)
    assert named(tokenizer) == tuple(ids)
    [own] = expected(small("plain"), ["a"])
    row = tokenizer.encode_padded(["a"], max_length=9, padding="max_length")["input_ids"][0]
    assert row.tolist() == [ids[2]] * (9 - len(own)) + own

    saved = {"strategy": "BatchLongest", "direction": "Left", "pad_id": 5, "pad_type_id": 0}
    saved |= {"pad_token": "x", "pad_to_multiple_of": None}
    (tmp_path / "tokenizer_config.json").unlink()
    source = edited(small("plain"), tmp_path, lambda file: file.update(padding=saved))
    assert raytok.Tokenizer.load(source).encode_padded(["", "a b"])["input_ids"][0, 0] == 5


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"pairs": ["a", "b"]}, InputError, "1 texts, but 2 pairs"),
        ({"pairs": "a"}, InputError, "expected a list of strings"),
        ({"pairs": [None], "max_length": 9}, InputError, "item 0 is null"),
        ({"max_length": 1}, SettingsError, "at least 2, the number of special tokens"),
        ({"max_length": 2, "pairs": ["a"]}, SettingsError, "at least 3, the number of special"),
        ({"max_length": 5, "stride": 3}, SettingsError, "stride is 3; it must be less than 3"),
        ({"max_length": 5, "stride": -1}, SettingsError, "stride is -1"),
        ({"max_length": 7, "stride": 2, "pairs": ["a b c"]}, InputError, "item 0: .* window of 2"),
        ({"stride": 1}, SettingsError, "stride needs a max_length"),
        ({"padding": "max_length"}, SettingsError, "needs a max_length"),
        ({"padding": True}, SettingsError, "expected 'longest' or 'max_length'"),
        ({"padding_side": "top"}, SettingsError, "padding_side is 'top'"),
        ({"pad_to_multiple_of": 0}, SettingsError, "pad_to_multiple_of is 0"),
        ({"truncation": True}, SettingsError, "expected 'longest_first' or"),
        ({"truncation": "only_second"}, SettingsError, "needs pairs"),
        ({"truncation": "only_second", "pairs": ["a"], "max_length": 6}, InputError, "alone fills"),
    ],
    ids=str,
)
def test_bad_input_is_refused_by_name(options, kind, message):
    with pytest.raises(kind, match=message):
        loaded("bert").encode_padded(["high water at six"], **options)


def test_rows_that_memory_cannot_hold_are_refused_before_they_are_made():
    with pytest.raises(InputError, match="1,073,741,824,000 ids, which is more than memory holds"):
        loaded("bert").encode_padded(["a"] * 1000, pad_to_multiple_of=2**30)
    with pytest.raises(InputError, match="more than memory holds"):
        loaded("bert").encode_padded(["a " * 10**6], ["b " * 10**6], max_length=9, stride=2)


def test_what_the_files_do_not_say_is_refused():
    with pytest.raises(SettingsError, match="no pad token; load it with one as pad_token"):
        raytok.Tokenizer.load(small("plain")).encode_padded(["a"])
    without_bos = raytok.Tokenizer.load(folder("bert"), add_bos=False)
    assert without_bos.encode_padded(["a"])["input_ids"].tolist() == [
        expected(folder("bert"), ["a"])[0][1:]
    ]
    with pytest.raises(SettingsError, match="without add_bos"):
        without_bos.encode_batch(["a"], pairs=["b"])
    with pytest.raises(SettingsError, match="device=True"):
        loaded("bert").encode_batch(["a"], pairs=["b"], device=True)


def test_a_row_that_is_longer_than_the_model_takes_is_refused_unless_it_is_cut():
    texts = ["ebb", "tide " * 900]
    with pytest.raises(InputError, match=r"item 1 has 902 ids.* takes 512; pass max_length=512"):
        loaded("bert").encode_padded(texts)
    assert loaded("bert").encode_padded(texts, max_length=1000)["input_ids"].shape == (2, 902)


def test_a_pad_token_can_be_named_at_loading():
    tokenizer = raytok.Tokenizer.load(folder("gpt2"), "cpu", pad_token="<|endoftext|>")
    [short, long] = expected(folder("gpt2"), ["Hi", "Hi there"])
    assert tokenizer.encode_padded(["Hi", "Hi there"])["input_ids"].tolist() == [
        [*short, 50256],
        long,
    ]
    with pytest.raises(SettingsError, match="no token of"):
        raytok.Tokenizer.load(folder("gpt2"), pad_token="<pad>")
