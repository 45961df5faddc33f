"""What only Linux has may be missing, as on macOS, and so may the folder `shared`."""

import math
import mmap
import os
import platform
import runpy

import pytest

import raytok
from raytok.cores import usable_cores
from raytok.engines.cuda.results import ResultMemory
from tests import assets
from tests.assets import ROOT, expected
from tests.hard_text import prose
from tests.jobs import pack, read_table, run, write_jsonl
from tests.small_tokenizers import small

LINUX_ONLY = {
    os: ("posix_fa", "POSIX_FADV", "sched_get", "sched_set", "fdatasync", "memfd", "pipe2"),
    mmap: ("MADV_HUGEPAGE", "MADV_NOHUGEPAGE", "MADV_DONTFORK", "MAP_POPULATE"),
}


@pytest.fixture
def not_linux(monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    for module, prefixes in LINUX_ONLY.items():
        for name in dir(module):
            if name.startswith(prefixes):
                monkeypatch.delattr(module, name)


def test_files_are_encoded_and_packed_without_linux(not_linux, tmp_path, out):
    texts = [prose(900, seed) for seed in range(20)]
    wanted = expected(small("plain"), texts)
    assert raytok.Tokenizer.load(small("plain"), "cpu").encode_batch(texts).to_pylist() == wanted
    run(write_jsonl(tmp_path / "a.jsonl", texts), out)
    assert read_table(out)["input_ids"].to_pylist() == wanted
    pack(out, tmp_path / "packed", length=64)
    assert len(read_table(tmp_path / "packed")) == math.ceil(sum(map(len, wanted)) / 64)
    assert usable_cores(tmp_path) == os.cpu_count()


def test_a_large_result_needs_no_huge_pages(not_linux):
    memories = [ResultMemory(1000) for _ in range(2)]  # the first may take an earlier one's pages
    assert len(memories[1].keep(10)) == 10


@pytest.mark.parametrize(("system", "uses_zig"), [("Linux", True), ("Darwin", False)])
def test_with_no_compiler_only_linux_builds_for_linux(monkeypatch, system, uses_zig):
    monkeypatch.setattr(platform, "system", lambda: system)
    monkeypatch.setenv("CXX", "no-such-compiler")
    backend = runpy.run_path(ROOT / "raytok/engines/native/csrc/build_backend.py")
    assert ("-linux-" in str(backend["_with_compiler"](None))) == uses_zig


def test_ci_skips_without_the_shared_folder_but_fails_on_a_gap_in_it(tmp_path, monkeypatch):
    monkeypatch.setenv("CI", "true")
    monkeypatch.delenv("TEST_ASSETS", raising=False)
    monkeypatch.setattr(assets, "SHARED", tmp_path / "shared")
    with pytest.raises(pytest.skip.Exception, match="needs shared/corpus"):
        assets.shared("corpus")
    assets.SHARED.mkdir()
    with pytest.raises(pytest.fail.Exception, match="needs shared/corpus"):
        assets.shared("corpus")
