"""The kernels as code: they compile for real cards, and have no race and no stray access."""

import os
import re
import subprocess
import sys

import pytest

import raytok
from raytok.engines import selection
from raytok.engines.cuda import layout
from raytok.engines.cuda.device import compile_kernels
from raytok.engines.cuda.emulator import EmulatedDevice
from tests.assets import assert_same, expected, missing, oracle
from tests.hard_text import added_tokens, hard_texts
from tests.small_tokenizers import small

pytestmark = pytest.mark.slow

# Between them, these launch every kernel.
TOKENIZERS = ["nfc", "single word", "prepend", "prefix each piece", "falcon", "inverted"]
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-O1"]


def exercise(**device_options):
    """Returns the kernels that were launched."""
    launched = set()
    with pytest.MonkeyPatch.context() as patch:
        device = EmulatedDevice(raytok.Settings(), multiprocessors=1, **device_options)
        honest = device.library.launch
        patch.setattr(
            device.library, "launch", lambda name, *a: launched.add(name) or honest(name, *a)
        )
        patch.setattr(selection, "find_device", lambda settings: device)
        for name in TOKENIZERS:
            tokenizer = raytok.Tokenizer.load(small(name), "cuda")
            texts = hard_texts(1500, added_tokens(oracle(small(name)), 20))
            full = tokenizer._core.engine.job_bytes
            texts += ["ab" * 500, "潮" * 340, " " * 9000, "1" * 9000, ("1\x04" * full)[:full]]
            texts += [""] * (full // 3)
            rows = expected(small(name), texts)
            assert_same(tokenizer.encode_batch(texts), rows, texts)
            rows = rows[:1505]
            wanted = oracle(small(name)).decode_batch(rows, True)
            assert tokenizer.decode_batch(rows, True).to_pylist() == wanted
            assert "cuda: error" not in tokenizer.metrics()["fallbacks"]
    return launched


@pytest.mark.parametrize("reverse", [False, True])
def test_every_kernel_gives_the_reference_ids_in_both_thread_orders(reverse):
    assert exercise(reverse=reverse) == set(layout.kernel_bounds(layout.kernel_source()))


def run_sanitized(program):
    compiler = os.environ.get("CXX", "c++")
    libraries = [
        subprocess.check_output([compiler, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    if not os.path.isabs(libraries[0]):
        missing("a compiler with libasan")
    environment = os.environ | {
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0",
    }
    program = f"from tests.engines.cuda.test_kernels import *\n{program}"
    return subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True
    )


@pytest.mark.kernel_build
def test_the_kernels_are_clean_under_asan_and_ubsan():
    result = run_sanitized("exercise(flags=SANITIZERS)")
    assert result.returncode == 0, result.stderr[-4000:]


@pytest.mark.kernel_build
def test_the_sanitizers_would_notice_a_write_past_a_buffer():
    result = run_sanitized(
        "source = '#define KERNEL(n) void\\nKERNEL(THREADS) overrun(int* ids) { ids[3] = 0; }'\n"
        "device = EmulatedDevice(raytok.Settings(), flags=SANITIZERS, source=source)\n"
        "stream, buffer = device.stream(), device.allocate(3, 'i4')\n"
        "stream.launch('overrun', 1, 32, buffer); stream.wait()"
    )
    assert "heap-buffer-overflow" in result.stderr


@pytest.mark.kernel_build
@pytest.mark.parametrize("architecture", ["80", "90"])
def test_nvrtc_builds_every_kernel_without_spills_or_a_stack_frame(architecture):
    try:
        import cupy  # noqa: F401
    except ImportError:
        missing("the cuda12 or cuda13 extra")
    cubin, log = compile_kernels(f"sm_{architecture}", "--ptxas-options=-v")
    usage = dict(re.findall(r"Function properties for (\w+)\n\D*(.*)", log))
    clean = "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads"
    assert cubin.startswith(b"\x7fELF") and "warning" not in log
    assert usage == dict.fromkeys(layout.kernel_bounds(layout.kernel_source()), clean)
