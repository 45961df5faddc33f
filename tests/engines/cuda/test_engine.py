"""The CUDA engine around its kernels: jobs, lanes, memory, and what it leaves to the CPU."""

import base64
import random
import sys
import unicodedata

import numpy as np
import pyarrow as pa
import pytest

import raytok
from raytok import EngineError, InputError
from raytok.compiler import normalization, unicode
from raytok.data.documents import Documents
from raytok.data.rows import Rows
from raytok.engines.cuda import engine as engine_module
from raytok.engines.cuda import layout
from raytok.engines.cuda.emulator.device import EmulatedStream
from raytok.engines.options import EncodeOptions
from raytok.loading.reference import normalize
from tests.assets import DEVICES, assert_same, expected, folder, oracle, settings_for, share_of
from tests.hard_text import hard_texts, prose
from tests.small_tokenizers import edited, small

pytestmark = pytest.mark.slow

MIB = 1 << 20

RUNS = {
    "letters": lambda size: "a" * size,
    "spaces": lambda size: " " * size,
    "newlines": lambda size: "\n" * size,
    "digits": lambda size: "7" * size,
    "base64": lambda size: base64.b64encode(random.Random(0).randbytes(size * 3 // 4)).decode(),
    "chinese": lambda size: "潮海水" * (size // 9),
}


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


def load(name, device, **settings):
    return raytok.Tokenizer.load(small(name), "cuda", settings=settings_for(device, **settings))


def to_host(array):
    return array.get() if hasattr(array, "get") else array


@pytest.mark.parametrize("name", ["plain", "prepend", "prefix space"])
def test_batches_and_documents_larger_than_the_buffers_stay_on_the_device(name, device):
    tokenizer = load(name, device, cuda_memory_bytes=9 * MIB if name != "plain" else 2 * MIB)
    capacity = tokenizer._core.engine.capacity
    assert capacity <= 64 * 1024
    texts = [
        *hard_texts(3000),
        prose(5 * capacity).replace(".\n", "🌊"),
        "",
        *[""] * capacity,
        *["a"] * capacity,
    ]

    def encode():
        assert_same(tokenizer.encode_batch(texts), expected(small(name), texts), texts)

    assert share_of("cuda", tokenizer, encode) == 1


@pytest.mark.parametrize("name", ["plain", "prefix each piece"])
def test_the_worst_text_fits_at_every_size_around_a_full_job(name, device):
    tokenizer = load(name, device, cuda_memory_bytes=6 * MIB)
    engine = tokenizer._core.engine
    for size in (engine.job_bytes, engine.capacity // 4, layout.BLOCK_BYTES):
        for unit in ("1\x04", "\x04\x01a"):  # a token for each byte, and a miss for each two
            for text in ((unit * size)[: size + extra] for extra in (-1, 0, 1)):
                assert_same(tokenizer.encode_batch([text]), expected(small(name), [text]), [text])


@pytest.mark.parametrize("length", [8, 9, 16, 17, 32, 33, 1023, 1024, 1025])
def test_pieces_at_the_limit_of_each_merge_queue(length, device):
    tokenizer = load("plain", device)
    texts = ["".join(random.Random(seed).choices("abthe", k=length)) for seed in range(40)]

    def encode():
        assert_same(tokenizer.encode_batch(texts), expected(small("plain"), texts), texts)

    assert share_of("cuda", tokenizer, encode) == (length <= layout.MAX_PIECE_BYTES)


@pytest.mark.parametrize("name", ["qwen3.5", "replace", "stripping"])
def test_long_runs_get_the_reference_ids_and_cost_only_themselves(name, device):
    tokenizer, margin = load(name, device), prose(3000)
    texts = [f"{margin} <r>{run(20_000)}<l> {margin}" for run in RUNS.values()]
    assert_same(tokenizer.encode_batch(texts), expected(small(name), texts), texts)
    assert tokenizer.metrics()["bytes"]["cuda"] >= len(texts) * 5900


@pytest.mark.parametrize("run", RUNS)
def test_the_kernels_work_grows_no_faster_than_a_run_does(run):
    tokenizer, work = load("qwen3.5", "emulator"), []
    library = tokenizer._core.engine.device.library
    for size in (20_000, 200_000):
        before = sum(library.work().values())
        tokenizer.encode_batch([RUNS[run](size)])
        work.append(sum(library.work().values()) - before)
    assert 0 < work[1] < 12 * work[0]


@pytest.mark.parametrize("form", ["NFC", "NFKC"])
def test_the_kernels_flag_exactly_the_text_that_normalization_changes(form, device):
    engine, generator = load(form.lower(), device)._core.engine, random.Random(0)
    data = normalization.normal_form(form)
    marks = unicode.text_of(np.flatnonzero(data.order | data.combining))
    composed = [c for c in map(chr, range(0x3100)) if unicodedata.decomposition(c)] + ["가", "각"]
    texts = [unicode.text_of(pair) for pair in normalization.unstable_pairs(form)[::3]]
    for character in composed:
        parts = unicodedata.normalize("NFD", character)
        for start in (character, parts, parts[0]):
            tail = generator.choices(
                [*parts[1:], *generator.sample(marks, 2), "\u0323", "\u0301"], k=2
            )
            texts += [start, start + tail[0], start + "".join(tail)]

    sent = []

    def fallback(documents, options, reasons):
        sent.extend(documents.strings)
        return Rows.empty(len(documents))

    engine.encode(Documents.of(texts), EncodeOptions(), fallback)
    changed = [text for text in texts if normalize(form, text) != text]
    assert len(sent) == len(changed)
    wrong = [ascii(text) for part, text in zip(sent, changed, strict=True) if part not in text]
    assert wrong == []


def test_indic_and_thai_text_in_nfc_stays_on_the_device(device):
    tokenizer = load("nfc", device)
    texts = ["জোয়ার ভাটা নদীতে", "கடல் அலைகள் கொண்டு வரும் பாதை", "ज़्वार-भाटा आता है", "น้ำขึ้นน้ำลงที่นี่"]
    texts = [normalize("NFC", text) for text in texts]
    assert share_of("cuda", tokenizer, lambda: tokenizer.encode_batch(texts)) == 1


def test_one_odd_character_costs_only_the_stretch_around_it(device):
    tokenizer = load("nfc", device)
    texts = ["fine", f"{prose(5000)} cafe\u0301 {prose(5000)} \u212b", "fine"]
    assert_same(tokenizer.encode_batch(texts), expected(small("nfc"), texts), texts)
    metrics = tokenizer.metrics()
    assert 0 < metrics["bytes"]["cpu"] < 40 and metrics["fallbacks"] == {"cuda: not normalized": 1}
    assert sum(metrics["bytes"].values()) == sum(len(text.encode()) for text in texts)


def test_a_byte_with_no_token_is_left_to_the_cpu(tmp_path, device):
    def forget_a_byte(layout):
        model = layout["model"]
        model["merges"] = [pair for pair in model["merges"] if "$" not in "".join(pair)]
        model["vocab"]["unused"] = model["vocab"].pop("$")

    path, texts = edited(small("plain"), tmp_path, forget_a_byte), ["a$", "$", "..$..", "a"]
    tokenizer = raytok.Tokenizer.load(path, "cuda", settings=settings_for(device))
    assert_same(tokenizer.encode_batch(texts), expected(path, texts), texts)
    assert tokenizer.metrics()["bytes"]["cuda"] == 1


@pytest.mark.parametrize("unknown", ["<unk>", None])
def test_with_one_fallback_byte_missing_only_text_that_needs_it_is_left(tmp_path, device, unknown):
    def forget_a_byte(layout):
        layout["model"]["unk_token"] = unknown
        layout["model"]["vocab"]["never a piece"] = layout["model"]["vocab"].pop("<0x09>")

    path = edited(folder("llama2"), tmp_path, forget_a_byte)
    tokenizer = raytok.Tokenizer.load(path, "cuda", settings=settings_for(device))
    texts = [f"{prose(3000)} 🌊 ti\t\tde {prose(3000)}", "🌊"]
    assert_same(tokenizer.encode_batch(texts), expected(path, texts), texts)
    assert 0 < tokenizer.metrics()["bytes"]["cpu"] < 40
    texts = hard_texts(1000) + hard_texts(20, longest=600)
    assert_same(tokenizer.encode_batch(texts), expected(path, texts), texts)


@pytest.mark.parametrize("name", ["nfc", "nfkc", "prepend", "prefix each piece", "metaspace first"])
@pytest.mark.parametrize("form", [list, pa.array])
def test_stretches_are_patched_in_across_jobs_and_parts_of_documents(name, form, device):
    tokenizer, generator = load(name, device, cuda_memory_bytes=9 * MIB), random.Random(0)
    odd = ["e\u0301", "ﷺ" * 30, "a" * 1100, "7" * 4200, " " * 5000, "<s>", *hard_texts(20)]
    texts = [
        "".join(prose(generator.randrange(600), n) + generator.choice(odd) for n in range(count))
        for count in (0, 1, 3, 400, 1, 0, 20)
    ]
    texts += ["a" * 70_000 + " the end", "ﷺ" * 9000]  # no safe cut, and more ids than bytes
    wanted = expected(small(name), texts)
    assert_same(tokenizer.encode_batch(form(texts)), wanted, texts)
    metrics = tokenizer.metrics()
    assert sum(metrics["bytes"].values()) == sum(len(text.encode()) for text in texts)
    assert sum(metrics["tokens"].values()) == sum(map(len, wanted))
    ids, offsets = map(to_host, tokenizer.encode_batch(form(texts), device=True))
    assert_same(np.split(ids, offsets[1:-1]), wanted, texts)
    assert "cuda: error" not in tokenizer.metrics()["fallbacks"]


def test_a_large_results_memory_is_used_again_only_once_no_view_of_it_is_left():
    tokenizer = load("plain", "emulator", cuda_memory_bytes=2 * MIB)
    first, second = ([prose(900, seed)] * 200 for seed in (1, 2))
    rows = tokenizer.encode_batch(first)
    address, last = rows.values.buffers()[1].address, rows[-1].values.to_numpy()
    del rows
    kept = tokenizer.encode_batch(second)
    assert [last.tolist()] == expected(small("plain"), first[-1:])
    del last
    assert tokenizer.encode_batch(first).values.buffers()[1].address == address
    assert_same(kept, expected(small("plain"), second), second)


def test_a_job_with_trouble_runs_only_once():
    tokenizer = load("nfc", "emulator")
    device, launches = tokenizer._core.engine.device, []
    for text in prose(9000), f"{prose(4000)} e\u0301 {prose(4000)}":
        before = device.launches
        tokenizer.encode_batch([text])
        launches.append(device.launches - before)
    assert launches[0] == launches[1]


def test_a_list_of_strings_is_never_joined_or_left_with_utf8(device):
    texts = [prose(500) + widest for widest in "zé潮🌊"]
    documents, sizes = Documents(texts), list(map(sys.getsizeof, texts))
    load("plain", device)._core.engine.encode(documents, EncodeOptions(), None)
    assert documents.holds_strings and list(map(sys.getsizeof, texts)) == sizes
    assert documents.nbytes == len("".join(texts).encode())
    with pytest.raises(InputError, match="item 1 has a lone surrogate"):
        load("plain", device).encode_batch(["a", "b\ud800"])


def test_rows_too_long_or_too_wide_for_a_decoding_job_and_unknown_ids(tmp_path, device):
    def add_a_wide_token(layout):
        layout["added_tokens"][-1]["content"] = "w" * 900

    path = edited(small("plain"), tmp_path, add_a_wide_token)
    settings = settings_for(device, cuda_memory_bytes=2 * MIB)
    tokenizer, wide = raytok.Tokenizer.load(path, "cuda", settings=settings), 3002
    rows = [[300] * 9, [wide] * 900, [], [400] * 20_000, *[[500, wide]] * 40, *[[]] * 9000, [600]]
    assert tokenizer.decode_batch(rows).to_pylist() == oracle(path).decode_batch(rows, False)
    assert tokenizer.decode_batch([None, [wide]]).to_pylist() == [None, "w" * 900]
    assert tokenizer.decode_batch([]).to_pylist() == []
    with pytest.raises(InputError, match="item 9045: id 3003 at position 1"):
        tokenizer.decode_batch([*rows, [1, 3003]])
    assert tokenizer.metrics()["fallbacks"] == {}


@pytest.mark.parametrize("name", ["plain", "prepend"])
def test_the_kernels_agree_with_python_about_what_is_utf8(name, device):
    tokenizer, generator = load(name, device), random.Random(0)
    edges = b"a\x7f\x80\x8f\x90\x9f\xa0\xbf\xc0\xc1\xc2\xdf\xe0\xed\xef\xf0\xf4\xf5\xff"
    cases = [
        bytes([lead, second]) + b"\x80" * n
        for lead in edges[8:]
        for second in edges[1:8]
        for n in range(3)
    ]
    cases += [bytes(generator.choices(edges, k=3)) for _ in range(60)]
    for case in cases:
        text = b"x" * generator.randrange(12, 17) + case
        if text.decode(errors="ignore").encode() == text:
            assert tokenizer.encode_batch(pa.array([text])).to_pylist() == expected(
                small(name), [text.decode()]
            )
        else:
            with pytest.raises(InputError, match="item 1 is not valid UTF-8"):
                tokenizer.encode_batch(pa.array([b"", text]))


def test_invalid_utf8_in_a_later_job_is_named_by_the_callers_row(device):
    tokenizer = load("plain", device, cuda_memory_bytes=2 * MIB)
    texts = [b"the tide " * 100] * 500
    texts[400] = b"ab\xff"
    with pytest.raises(InputError, match="item 400 is not valid UTF-8 at byte 2"):
        tokenizer.encode_batch(pa.array(texts))


@pytest.mark.parametrize("options", [{}, {"max_length": 5}])
@pytest.mark.parametrize(
    "texts", [[], [""], ["the tide", ""], [*[prose(900)] * 400, "e\u0301", prose(200_000)]]
)
def test_ids_can_be_left_on_the_device(texts, options, device):
    tokenizer = load("nfc", device, cuda_memory_bytes=8 * MIB)
    ids, offsets = tokenizer.encode_batch(texts, device=True, **options)
    assert (
        ids.__dlpack_device__()[0]
        == offsets.__dlpack_device__()[0]
        == (2 if device == "card" else 1)
    )
    rows = pa.LargeListArray.from_arrays(to_host(offsets), to_host(ids))
    assert rows.type == pa.large_list(pa.int32())
    assert rows == tokenizer.encode_batch(texts, **options)
    assert options or rows.to_pylist() == expected(small("nfc"), texts)


def test_device_output_without_the_cuda_engine_says_so():
    with pytest.raises(EngineError, match="device=True needs the cuda engine"):
        raytok.Tokenizer.load(small("plain"), "cpu").encode_batch(["a"], device=True)


@pytest.mark.parametrize("limit", [3 * MIB, 20 * MIB])
def test_device_memory_stays_under_the_cap(limit):
    engine = load("plain", "emulator", cuda_memory_bytes=limit)._core.engine
    assert limit / 3 < engine.device.allocated_bytes <= limit


def test_a_cap_that_is_too_low_is_refused_with_what_is_needed():
    with pytest.raises(EngineError, match=r"needs \d+\.\d MiB .* allows 0.1 MiB"):
        load("plain", "emulator", cuda_memory_bytes=100_000)


def test_a_request_is_one_copy_one_graph_launch_and_one_wait(monkeypatch):
    tokenizer, calls = load("nfc", "emulator"), []
    device = tokenizer._core.engine.device
    for name in ("upload", "download", "copy", "zero", "launch", "replay", "wait"):
        honest = getattr(EmulatedStream, name)
        monkeypatch.setattr(
            EmulatedStream, name, lambda *a, n=name, f=honest: calls.append(n) or f(*a)
        )
    for name in ("allocate", "hand_over", "allocate_pinned", "stream"):
        monkeypatch.setattr(device, name, lambda *a, n=name: calls.append(n))
    tokenizer.encode(prose(100_000))
    assert calls == ["upload", "replay", "wait"]


def test_a_warm_start_compiles_nothing(monkeypatch):
    load("plain", "emulator")
    monkeypatch.setattr(engine_module, "compile_tables", None)
    assert load("plain", "emulator").engine == "cuda-emulated"


def test_a_broken_context_leaves_everything_to_the_cpu():
    tokenizer, texts = load("plain", "emulator", cuda_memory_bytes=2 * MIB), [prose(900)] * 300
    engine = tokenizer._core.engine
    engine.device.failure = RuntimeError("an illegal memory access was encountered")
    for _ in range(2):
        assert_same(tokenizer.encode_batch(texts), expected(small("plain"), texts), texts)
    assert engine.broken and tokenizer.metrics()["fallbacks"] == {"cuda: error": 2}
