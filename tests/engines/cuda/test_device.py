"""`device.py` itself, against a stand-in for CuPy: what the emulator alone cannot show."""

import gc
import logging
import multiprocessing
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import raytok
from raytok import EngineError, InputError, Settings
from raytok.engines import crossover
from raytok.engines.cuda.device import target_for
from tests.assets import assert_same, expected, folder, missing, oracle, settings_for, share_of
from tests.hard_text import prose
from tests.small_tokenizers import edited, small

pytestmark = pytest.mark.slow

TEXTS = [prose(900, seed) for seed in range(300)]  # several jobs


@pytest.fixture
def machine(monkeypatch):
    try:
        from tests.engines.cuda.cupy_stand_in import Machine
    except ImportError:
        missing("the cuda12 or cuda13 extra")
    machine = Machine()
    monkeypatch.setitem(sys.modules, "cupy", machine.cupy)
    monkeypatch.setattr(crossover, "SIZES", crossover.SIZES[:4])
    return machine


def load(engine="cuda", **settings):
    return raytok.Tokenizer.load(small("plain"), engine, settings=Settings(**settings))


def check(tokenizer, texts=TEXTS):
    assert_same(tokenizer.encode_batch(texts), expected(small("plain"), texts), texts)


def test_the_stand_in_refuses_what_cupy_would(machine):
    cuda = machine.cupy.cuda
    with pytest.raises(TypeError):
        cuda.Stream(nonblocking=True)
    with pytest.raises(AssertionError, match=r"size=1\.5"):
        cuda.Memory(1.5)
    stream = cuda.Stream()
    cuda.runtime.setDevice(1)
    with pytest.raises(AssertionError, match="card 0 was used on card 1"):
        stream.synchronize()
    assert machine.contexts == {0, 1}


def test_an_engine_on_gpu_3_touches_no_other_card_from_any_thread(machine):
    machine.cupy.cuda.runtime.setDevice(3)
    held = [load()]

    def use_and_drop():
        tokenizer = held.pop()
        assert share_of("cuda", tokenizer, lambda: check(tokenizer)) == 1
        assert tokenizer.decode_batch(tokenizer.encode_batch(["a"], device=True))[0]
        assert tokenizer.metrics()["fallbacks"] == {}

    with ThreadPoolExecutor(1) as thread:
        thread.submit(use_and_drop).result()
        thread.submit(gc.collect).result()
        assert thread.submit(machine.cupy.cuda.runtime.getDevice).result() == 0
    assert machine.contexts == machine.freed_on == {3}


def test_a_thread_on_another_card_gets_that_back(machine):
    tokenizer, runtime = load(), machine.cupy.cuda.runtime
    runtime.setDevice(2)
    assert share_of("cuda", tokenizer, lambda: check(tokenizer, ["the tide"])) == 1
    assert runtime.getDevice() == 2


@pytest.mark.parametrize("cause", ["not BPE", "dropout", "MiB of device memory"])
def test_a_tokenizer_is_refused_before_the_card_is_opened(machine, cause, tmp_path):
    source = edited(small("plain"), tmp_path, lambda t: t["model"].update(dropout=0.1))
    source = {"not BPE": folder("bert"), "dropout": source}.get(cause, small("plain"))
    with pytest.raises(EngineError, match=cause):
        raytok.Tokenizer.load(source, "cuda", settings=Settings(cuda_memory_bytes=1000))
    assert machine.contexts == set()


@pytest.mark.parametrize(
    ("error", "driver", "warning"),
    [
        (35, 12040, "supports CUDA 12.4, and CuPy needs CUDA 13.0; install raytok's extra cuda12"),
        (35, 11080, "supports CUDA 11.8, and CuPy needs CUDA 13.0; upgrade the driver"),
        (803, 13000, "the NVIDIA driver does not work"),
        (35, 0, ""),
        (100, 13000, ""),
    ],
)
def test_a_driver_that_cannot_be_used_is_a_warning_and_none_is_not(
    machine, caplog, error, driver, warning
):
    machine.error, machine.driver_version = error, driver
    with caplog.at_level(logging.WARNING):
        assert load("auto").engine == "cpu"
    assert warning in caplog.text and bool(caplog.text) == bool(warning)


def test_a_card_that_nvrtc_does_not_know_gets_ptx_for_the_newest_that_it_does(machine):
    from cupy.cuda import nvrtc

    machine.architecture = 19, 0
    check(load(), ["the tide"])
    assert f".target sm_{max(nvrtc.getSupportedArchs())}".encode() in machine.loaded_code[-1]
    assert target_for(90) == "sm_90"
    with pytest.raises(EngineError, match="has dropped sm_20"):
        target_for(20)


@pytest.mark.parametrize("options", [{}, {"max_length": 5}])
def test_ids_left_on_the_device_follow_the_callers_stream_and_never_wait_for_it(machine, options):
    tokenizer, texts = load(), [*TEXTS, "a" * 2000]
    with (stream := machine.cupy.cuda.Stream()):
        ids, offsets = tokenizer.encode_batch(texts, device=True, **options)
        tokenizer.encode_batch(["more"], device=True)  # it must not free what is still to be copied
        assert stream.waits == 0 and stream.queued
        rows = np.split(ids.get(), offsets.get()[1:-1])
    assert_same(rows, tokenizer.encode_batch(texts, **options).to_pylist(), texts)
    tokenizer.encode_batch(["more"], device=True)
    assert len(tokenizer._core.engine.device._handed_over.value) == 2


@pytest.mark.parametrize("engine", ["cuda", "cpu"])
@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.uint16])
def test_ids_on_a_gpu_decode_in_every_form(machine, engine, dtype):
    tokenizer, array = load(engine), machine.cupy.array
    ids = np.random.default_rng(0).integers(3000, size=(7, 40)).astype(dtype)
    wanted = oracle(small("plain")).decode_batch(ids[:, 5:].tolist(), False)
    pair = array(ids[:, 5:].ravel()), array(np.arange(8, dtype=np.uint64) * 35)
    for rows in array(ids)[:, 5:], pair, [array(row) for row in ids[:, 5:]]:
        assert tokenizer.decode_batch(rows).to_pylist() == wanted
    assert tokenizer.metrics()["fallbacks"] == {}
    with pytest.raises(InputError, match=r"item 1: position 0 holds .*4294967296"):
        tokenizer.decode_batch(array([[1], [1 << 32]]))
    with pytest.raises(InputError, match="offsets must ascend"):
        tokenizer.decode_batch((array([1, 2]), array(np.array([0, 3], np.int32))))


def test_auto_gives_each_call_to_the_engine_that_was_quicker_and_measures_once(
    machine, monkeypatch, tmp_path
):
    # By size, the GPU's time and then the CPU's: for encoding, and then for decoding.
    times = iter([9, 1, 9, 1, 1, 9, 9, 1] + [9, 1] * 3 + [1, 9])
    monkeypatch.setattr(crossover, "_seconds", lambda call: call() and next(times))
    load("auto", compile_cache_dir=tmp_path, threads=1)
    tokenizer = load("auto", compile_cache_dir=tmp_path, threads=1)
    assert next(times, None) is None and tokenizer.engine == "cuda"
    for size, share in (100, 0), (4000, 0), (16_000, 1), (500_000, 0):
        assert share_of("cuda", tokenizer, lambda n=size: check(tokenizer, [prose(n)])) == share
    assert share_of("cpu", tokenizer, lambda: tokenizer.encode("the tide")) == 1

    launches = []
    monkeypatch.setattr(
        tokenizer._core.engine.batch_decoder, "decode", lambda ids, *_: launches.append(len(ids))
    )
    for count in 100, 20_000:
        tokenizer.decode_batch([[5] * count])
    assert launches == [20_000]


def test_a_forked_child_uses_the_cpu_engine():
    tokenizer = raytok.Tokenizer.load(small("plain"), "cuda", settings=settings_for("emulator"))
    texts = TEXTS * 2
    wanted = expected(small("plain"), texts)
    assert_same(tokenizer.encode_batch(texts), wanted, texts)  # starts the lanes' threads

    def child():
        rows = tokenizer.encode_batch(texts)
        assert rows.to_pylist() == wanted and texts[0] in tokenizer.decode_batch(rows)[0].as_py()
        assert tokenizer.engine == "cpu" and tokenizer.metrics()["fallbacks"] == {}
        with pytest.raises(EngineError, match="forked process"):
            tokenizer.encode_batch(["a"], device=True)

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join()
    assert process.exitcode == 0
    assert share_of("cuda", tokenizer, lambda: check(tokenizer)) == 1
