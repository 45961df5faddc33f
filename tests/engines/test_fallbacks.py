"""The start-up probe, and the way down from one engine to the next."""

import itertools
import json
import logging

import pytest

import raytok
from raytok import EngineError, SettingsError
from raytok.data.rows import Rows
from raytok.engines.cuda.engine import CudaEngine
from raytok.engines.native.engine import NativeEngine
from raytok.engines.reference import ReferenceEngine
from tests.assets import assert_same, expected, field_report, folder, has_gpu, settings_for
from tests.hard_text import prose
from tests.small_tokenizers import edited, small

EMULATED = settings_for("emulator")


def spoil(monkeypatch, engine):
    honest = engine.encode

    def encode(self, *arguments):
        rows = honest(self, *arguments)
        return Rows(rows.ids ^ (rows.ids == rows.ids.max()), rows.offsets)

    monkeypatch.setattr(engine, "encode", encode)


@pytest.mark.parametrize(
    ("engine", "next_down"), [(CudaEngine, "cpu"), (NativeEngine, "reference")]
)
@pytest.mark.slow
def test_an_engine_that_fails_the_probe_is_passed_over_or_refused(
    monkeypatch, caplog, engine, next_down
):
    for spoiled in {CudaEngine, engine}:
        spoil(monkeypatch, spoiled)
    with caplog.at_level(logging.WARNING):
        assert raytok.Tokenizer.load(small("plain"), settings=EMULATED).engine == next_down
    assert (
        f"the {engine.kind} engine cannot serve" in caplog.text
        and "failed the probe" in caplog.text
    )
    with pytest.raises(EngineError, match="failed the probe"):
        raytok.Tokenizer.load(small("plain"), engine.kind, settings=EMULATED)


@pytest.mark.slow
def test_an_error_in_one_call_is_retried_on_the_next_engine_and_counted(monkeypatch):
    tokenizer = raytok.Tokenizer.load(small("plain"), settings=EMULATED)

    def fail(*arguments):
        raise MemoryError("out of memory")

    for engine, finished in (CudaEngine, "cpu"), (NativeEngine, "reference"):
        monkeypatch.setattr(engine, "encode", fail)
        assert [tokenizer.encode("the tide")] == expected(small("plain"), ["the tide"])
        assert tokenizer.metrics()["bytes"][finished] == len("the tide")
    monkeypatch.undo()
    tokenizer.encode("sea")
    assert tokenizer.metrics()["bytes"]["cuda"] == 3
    assert tokenizer.metrics()["fallbacks"] == {"cuda: error": 2, "cpu: error": 1}


@pytest.mark.slow
def test_the_kernels_refuse_a_model_that_is_not_bpe():
    with pytest.raises(EngineError, match="its model is WordPiece, not BPE"):
        raytok.Tokenizer.load(folder("bert"), "cuda", settings=EMULATED)


def with_model(**changes):
    return lambda layout: layout["model"].update(changes)


def with_part(part, **component):
    return lambda layout: layout.update({part: component})


@pytest.mark.parametrize(
    ("engines", "change", "reason"),
    [
        ("cuda cpu", with_model(dropout=0.1), "uses dropout"),
        ("cuda cpu", with_model(end_of_word_suffix="</w>"), "uses end_of_word_suffix"),
        ("cuda cpu", with_model(type="WordLevel", unk_token="a"), "its model is WordLevel"),
        ("cuda cpu", lambda layout: layout["model"]["vocab"].update(twin=5), "share an id"),
        ("cuda cpu", with_part("pre_tokenizer", type="UnicodeScripts"), "UnicodeScripts"),
        ("cuda cpu", with_part("normalizer", type="ByteLevel"), "normalizer .*ByteLevel"),
        ("cuda", with_part("normalizer", type="Lowercase"), "Lowercase"),
    ],
)
@pytest.mark.slow
def test_a_tokenizer_that_cannot_be_compiled_is_refused_with_the_reason(
    tmp_path, engines, change, reason
):
    path = edited(small("plain"), tmp_path, change)
    for engine in engines.split():
        with pytest.raises(EngineError, match=reason):
            raytok.Tokenizer.load(path, engine, settings=EMULATED)
    assert raytok.Tokenizer.load(path).engine == ("reference" if "cpu" in engines else "cpu")


@pytest.mark.slow
def test_gaps_in_the_ids_of_added_tokens_are_numbered_as_the_reference_does(tmp_path):
    path = edited(
        small("plain"), tmp_path, lambda layout: layout["added_tokens"][-1].update(id=9000)
    )
    for engine in ("cpu", "cuda"):
        tokenizer = raytok.Tokenizer.load(path, engine, settings=EMULATED)
        assert [tokenizer.encode("a<think>")] == expected(path, ["a<think>"])


def test_asking_for_an_engine_that_is_not_there_says_why():
    with pytest.raises(SettingsError, match="engine is 'gpu'"):
        raytok.Tokenizer.load(small("plain"), "gpu")
    if not has_gpu():
        with pytest.raises(EngineError, match=r"CuPy does not load|no GPU was found"):
            raytok.Tokenizer.load(small("plain"), "cuda")


@pytest.mark.parametrize("name", ["llama3", "qwen3"])
def test_characters_that_regex_engines_dispute_are_split_as_by_the_reference(tmp_path, name):
    """In a small vocabulary that has merges across these characters, a wrong split shows."""
    splitter = json.loads((folder(name) / "tokenizer.json").read_text())["pre_tokenizer"]
    path = edited(small("plain"), tmp_path, lambda layout: layout.update(pre_tokenizer=splitter))
    texts = ["".join(parts) for parts in itertools.product("'ſ\u180e a\n.1", repeat=5)]
    tokenizer = raytok.Tokenizer.load(path, "cpu")
    assert_same(tokenizer.encode_batch(texts), expected(path, texts), texts)
    assert tokenizer.metrics()["bytes"]["reference"] == 0


@pytest.mark.slow
def test_text_that_makes_the_reference_panic_is_an_ordinary_error():
    tokenizer = raytok.Tokenizer.load(small("qwen3.5"), "reference")
    with pytest.raises(EngineError, match="tokenizers cannot encode this text"):
        tokenizer.encode_batch([" " * 10_000_000])


def test_the_reference_gets_a_giant_document_in_parts(monkeypatch):
    report = field_report("giant_document")
    text, longest = report["input"]["unit"] * report["input"]["repeat"], []
    honest = ReferenceEngine.encode
    monkeypatch.setattr(ReferenceEngine, "max_document_bytes", 1000)
    monkeypatch.setattr(ReferenceEngine, "max_call_bytes", 1000)
    monkeypatch.setattr(
        ReferenceEngine,
        "encode",
        lambda self, d, o, _: longest.append(d.nbytes) or honest(self, d, o),
    )
    tokenizer = raytok.Tokenizer.load(folder("gpt2"), "reference")
    rows = tokenizer.encode_batch(["a", text, ""]).to_pylist()
    assert rows == expected(folder("gpt2"), ["a", text, ""])
    assert len(rows[1]) == report["expected"]["n_tokens"] and max(longest) <= 1000


@pytest.mark.slow
def test_a_byte_with_no_token_sends_only_its_surroundings_down_from_the_kernels():
    tokenizer = raytok.Tokenizer.load(folder("smollm2"), settings=EMULATED)
    texts = [prose(9000), f"{prose(9000)} ti\x04de ſ {prose(9000)} \U00040000 {prose(900)}", "\x04"]
    assert_same(tokenizer.encode_batch(texts), expected(folder("smollm2"), texts), texts)
    metrics = tokenizer.metrics()
    assert metrics["fallbacks"] == {"cuda: no token": 1} and 0 < metrics["bytes"]["cpu"] < 100


def test_what_the_cpu_engine_cannot_be_sure_of_goes_to_the_reference(tmp_path):
    """Whether stripped text still counts as the start depends on the reference's bookkeeping."""
    normalizer = {"type": "Strip", "strip_left": True, "strip_right": False}

    def strip(layout):
        layout.update(normalizer=normalizer, added_tokens=layout["added_tokens"][:3])

    path, texts = edited(small("metaspace first"), tmp_path, strip), ["the tide", "  the tide"]
    tokenizer = raytok.Tokenizer.load(path, "cpu")
    assert_same(tokenizer.encode_batch(texts), expected(path, texts), texts)
    assert_same(map(tokenizer.encode, texts), expected(path, texts), texts)
    metrics = tokenizer.metrics()
    assert metrics["fallbacks"] == {"cpu: needs the reference": 2}
    assert metrics["bytes"] == {"cuda": 0, "cpu": 2 * len(texts[0]), "reference": 2 * len(texts[1])}
