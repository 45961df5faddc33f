"""The promise itself: on real tokenizers, every engine gives the ids of the reference."""

import random
import string
from functools import cache
from itertools import cycle

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import raytok
from raytok.engines.cuda.layout import BLOCK_BYTES, CHUNK_BYTES
from tests import assets
from tests.assets import assert_same, expected, oracle, share_of
from tests.compiler.test_cuts import check_every_cut
from tests.hard_text import FRAGMENTS, added_tokens, hard_texts, prose

pytestmark = pytest.mark.slow

ENGINES = ["cpu", *assets.DEVICES]
CONTEXTS = "a{0}b {0}{0} x1{0}2A'{0}\ne{0}\u0323\n{0}  "
FEW_CONTEXTS = "a{0} {0}1"


class Subject:
    """One tokenizer, loaded once for all the tests below."""

    def __init__(self, name):
        self.name, self.folder = name, assets.folder(name)
        self.tokens = added_tokens(oracle(self.folder))
        self.load = cache(self._load)
        self.corpus_ids = cache(lambda corpus: expected(self.folder, assets.corpus(corpus)))

    def _load(self, engine):
        if self.name not in assets.BPE and engine != "cpu":
            pytest.skip("only BPE runs on a GPU")
        if engine == "emulator" and self.name not in assets.EMULATED and not assets.is_exhaustive:
            pytest.skip("its tables take long to compile; pass --exhaustive")
        if engine == "cpu":
            return raytok.Tokenizer.load(self.folder, "cpu")
        return raytok.Tokenizer.load(self.folder, "cuda", settings=assets.settings_for(engine))

    def check(self, engine, texts, **options):
        actual = self.load(engine).encode_batch(texts, **options)
        assert_same(actual, expected(self.folder, texts, **options), texts)


@pytest.fixture(scope="module", params=assets.ALL)
def subject(request):
    return Subject(request.param)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("corpus", assets.CORPORA)
def test_the_corpora_get_the_reference_ids_from_the_engine_itself(subject, corpus, engine):
    tokenizer, texts = subject.load(engine), assets.corpus(corpus)
    kind = "cpu" if engine == "cpu" else "cuda"

    def encode():
        assert_same(tokenizer.encode_batch(pa.array(texts)), subject.corpus_ids(corpus), texts)

    assert share_of(kind, tokenizer, encode) >= 0.99


@pytest.mark.parametrize("engine", ENGINES)
def test_hard_text_gets_the_reference_ids(subject, engine):
    texts = hard_texts(3000, subject.tokens)
    subject.check(engine, texts)
    subject.check(engine, texts, split_special_tokens=True, add_special_tokens=False)


@pytest.mark.parametrize("engine", ENGINES)
def test_any_batch_gets_the_reference_ids(subject, engine):
    subject.load(engine)
    fragment = st.sampled_from(FRAGMENTS + subject.tokens) | st.text(max_size=6)

    @settings(max_examples=40)
    @given(st.lists(st.lists(fragment, max_size=20).map("".join), max_size=8))
    def check(texts):
        subject.check(engine, texts)

    check()


@pytest.mark.parametrize("engine", ENGINES)
def test_every_scalar_value_gets_the_reference_ids_in_several_contexts(subject, engine, request):
    points = [point for point in range(0x110000) if not 0xD800 <= point < 0xE000]
    if not request.config.getoption("--exhaustive"):
        points = points[:0x250] + random.Random(0).sample(points[:0x32000], 2500) + points[::5000]
    # Past plane 1 there are only ideographs and empty or private planes, which get fewer contexts.
    texts = [(CONTEXTS if p < 0x20000 else FEW_CONTEXTS).format(chr(p)) for p in points]
    for start in range(0, len(texts), 100_000):
        stop = min(start + 100_000, len(texts))
        subject.check(engine, ["".join(texts[at : at + 10]) for at in range(start, stop, 10)])


@pytest.mark.parametrize("engine", assets.DEVICES)
def test_anything_may_straddle_the_edge_of_a_chunk_or_a_block(subject, engine):
    tokenizer, filler = subject.load(engine), prose(BLOCK_BYTES)
    straddlers = [
        "潮🌊é",
        "  \n\n  x",
        "12345 it'll",
        " e\u0301",
        *subject.tokens[-2:],
        subject.tokens[0],
    ]
    for edge in (CHUNK_BYTES * 2, BLOCK_BYTES):
        for text in straddlers:
            # A job starts at position 0, so each offset needs a call. One has a document end too.
            for back in assets.sample(range(min(len(text.encode()), 14) + 1), 4):
                head = filler[: edge - back]
                for texts in ([head + text + " end"], [head, "", text, "x"]):
                    assert_same(
                        tokenizer.encode_batch(texts), expected(subject.folder, texts), texts
                    )


def test_both_sides_of_a_safe_cut_give_the_ids_of_the_whole(subject):
    check_every_cut(subject.folder, subject.load("cpu")._core.cascade.cuts)


def test_a_giant_document_gets_the_reference_ids_on_several_threads(subject):
    tokenizer = raytok.Tokenizer.load(subject.folder, "cpu", settings=raytok.Settings(threads=3))
    text = "".join(hard_texts(3000, subject.tokens) + assets.corpus("multilingual")[:60])
    assert_same(tokenizer.encode_batch([text]), expected(subject.folder, [text]), [text])


def test_long_pieces_get_the_reference_ids(subject):
    alphabets = ["a", " ", "ACGT", "0123456789", string.ascii_letters + "+/", "潮水每天涨落两次"]
    generator = random.Random(0)
    sizes = [*range(1, 40), *range(250, 260), 4095, 4096, 4097, 40_000]
    subject.check("cpu", ["".join(generator.choices(a, k=n)) for a in alphabets for n in sizes])


@pytest.mark.parametrize("engine", ENGINES)
def test_any_ids_decode_natively_as_the_reference_decodes_them(subject, engine, monkeypatch):
    tokenizer, reference, generator = subject.load(engine), oracle(subject.folder), random.Random(0)
    known = sorted(reference.get_vocab().values())
    odd = known[:600] + known[-300:]  # bytes and special tokens
    rows = assets.sample((known[at : at + 9000] for at in range(0, len(known), 9000)), 4)
    rows += [generator.choices(ids, k=n % 9) for n in range(900) for ids in (known, odd)]
    if engine == "cpu":
        assert tokenizer._core.engine.decoder
    else:  # so that only the kernels can answer
        monkeypatch.setattr(type(tokenizer._core.decoder), "decode_rows", None)
    for skip in (False, True):
        wanted = reference.decode_batch(rows, skip)
        assert tokenizer.decode_batch(rows, skip).to_pylist() == wanted
        assert [tokenizer.decode(row, skip) for row in rows] == wanted


def test_a_stream_adds_up_to_what_decode_gives_after_the_prompt(subject):
    tokenizer, generator = subject.load("cpu"), random.Random(0)
    for text in hard_texts(300, subject.tokens, seed=5):
        ids, skip = tokenizer.encode(text).tolist(), generator.random() < 0.3
        at = generator.randrange(len(ids) + 1)
        whole = oracle(subject.folder).decode(ids, skip)
        assert tokenizer.decode(ids, skip) == whole

        from_start = tokenizer.streamer(skip_special_tokens=skip)
        head = "".join(map(from_start.put, ids[:at]))
        streamer = tokenizer.streamer(ids[:at], skip)
        tail = [streamer.put([token]) for token in ids[at:]]
        assert head + "".join(tail) + streamer.finish() == whole, (text, at)


def test_offsets_are_the_references(subject):
    tokenizer, reference = subject.load("cpu"), oracle(subject.folder)
    for text, adds, splits in zip(hard_texts(200, subject.tokens), cycle([0, 1]), cycle([0, 0, 1])):
        reference.encode_special_tokens = bool(splits)
        wanted = reference.encode(text, add_special_tokens=bool(adds))
        options = {"add_special_tokens": bool(adds), "split_special_tokens": bool(splits)}
        assert tokenizer.encode_with_offsets(text, **options) == (wanted.ids, wanted.offsets), text


def test_the_vocabulary_is_the_references(subject):
    tokenizer, reference = subject.load("cpu"), oracle(subject.folder)
    size = reference.get_vocab_size()
    assert tokenizer.vocab_size == size
    for number in (*range(0, size, 97), *range(size - 300, size + 3)):
        assert tokenizer.id_to_token(number) == (token := reference.id_to_token(number))
        assert token is None or tokenizer.token_to_id(token) == reference.token_to_id(token)
    assert tokenizer.token_to_id("no such token") is None
    assert tokenizer.id_to_token(-1) is tokenizer.id_to_token(2**70) is None


def test_a_chat_is_the_references_ids_of_the_text_that_transformers_renders(subject):
    from tests.chat.test_chat import TURNS  # benchmarks/gpu.sh runs this file without transformers

    messages = [{"role": "user", "content": text} for text in hard_texts(9, subject.tokens)]
    template = {"chat_template": "{{ bos_token }}" + TURNS}
    text = assets.renderer(subject.name).apply_chat_template(messages, tokenize=False, **template)
    tokenizer, [ids] = subject.load("cpu"), expected(subject.folder, [text], False)
    assert tokenizer.render_chat(messages, **template) == text
    assert tokenizer.encode_chat(messages, sanitize_control_tokens=False, **template) == ids
    body = {"messages": messages, "sanitize_control_tokens": False} | template
    assert tokenizer.encode_openai(body, trust_chat_template=True) == ids


def test_unknown_ids_are_passed_over_on_request_as_the_reference_does(subject):
    tokenizer, reference = subject.load("cpu"), oracle(subject.folder)
    [ids] = expected(subject.folder, ["High 🌊 water"])
    ids = [each for known in ids for each in (reference.get_vocab_size() + 5, known)]
    with pytest.raises(raytok.InputError, match="not in the vocabulary"):
        tokenizer.decode(ids)
    assert tokenizer.decode(ids, skip_unknown=True) == (text := reference.decode(ids, False))
    streamer = tokenizer.streamer(ids[:1], skip_unknown=True)
    assert "".join(map(streamer.put, ids[1:])) + streamer.finish() == text


def test_a_stream_ends_before_its_first_stop_string(subject):
    tokenizer, generator = subject.load("cpu"), random.Random(0)
    for ids in expected(subject.folder, [prose(80, seed) + "é🌊" for seed in range(50)]):
        text = oracle(subject.folder).decode(ids, False)
        starts = generator.sample(range(len(text)), 2)
        stops = [text[at : at + generator.randint(1, 9)] for at in starts] + [text[-2:] + "!"]
        streamer = tokenizer.streamer(stop=stops)
        streamed = "".join(map(streamer.put, ids)) + streamer.finish()
        first = min(stops[:2], key=lambda stop: (text.find(stop) + len(stop), -len(stop)))
        assert (streamed, streamer.stop_string) == (text[: text.find(first)], first)
