"""A command's chats are rendered in processes, and nothing else about the job changes."""

import gzip
import multiprocessing
import os
import subprocess
import sys
from contextlib import closing

import pytest

from raytok import Tokenizer
from raytok.datasets import processes
from raytok.datasets.backlog import Task
from raytok.errors import DatasetError
from tests.assets import eventually, folder
from tests.cli.test_commands import invoke
from tests.jobs import A, U, parts, run, write_rows
from tests.small_tokenizers import small

CHATS = [{"messages": [U(f"Tide {n}?"), A("High " * n)]} for n in range(1, 60)]
FLAGS = "--column", "messages", "--labels", "assistant", "--shard-bytes", 2000


@pytest.fixture(autouse=True)
def two_processes_for_any_input(monkeypatch):
    monkeypatch.setattr(processes, "MIN_BYTES", 1)
    monkeypatch.setenv("RAYTOK_THREADS", "2")


def test_the_parts_are_those_that_threads_write(tmp_path, monkeypatch):
    plain, packed = write_rows(tmp_path / "a.jsonl", CHATS), tmp_path / "b.jsonl.gz"
    packed.write_bytes(gzip.compress(plain.read_bytes()))
    options = {"column": "messages", "labels": "assistant", "shard_bytes": 2000}
    counts = run([plain, packed], tmp_path / "threads", folder("smollm2"), **options)
    monkeypatch.setattr("raytok.datasets.shard.tasks.encode_rows", None)  # in this process alone
    said = invoke("encode", plain, packed, "-t", folder("smollm2"), "-o", tmp_path / "out", *FLAGS)
    assert parts(tmp_path / "out") == parts(tmp_path / "threads") and counts["shards"] > 8
    assert f"cpu {counts['bytes']:,} B" in said.stdout
    eventually(lambda: not multiprocessing.active_children())


def test_a_bad_row_is_named(tmp_path):
    source = write_rows(tmp_path / "a.jsonl", [*CHATS, {"messages": [{"content": "Whose?"}]}])
    with pytest.raises(DatasetError, match=r"a\.jsonl line 60: messages\[0\]"):
        invoke("encode", source, "-t", folder("smollm2"), "-o", tmp_path / "out", *FLAGS)


def die(_):
    os._exit(1)


def test_a_process_that_dies_is_reported():
    runner = processes.ProcessRunner(Tokenizer.load(small("plain"))._core)
    with closing(runner), pytest.raises(DatasetError, match="a: its process has ended"):
        list(runner.run([Task(name, die, 1, name) for name in "ab"]))


WAITING = """
import os, sys, time, raytok
from raytok.datasets import backlog, processes

def wait(_):
    os.write(1, b"%d\\n" % os.getpid())
    time.sleep(600)

if __name__ == "__main__":
    runner = processes.ProcessRunner(raytok.Tokenizer.load(sys.argv[1])._core)
    list(runner.run([backlog.Task(name, wait, 1 << 30, name) for name in "ab"]))
"""


def test_no_process_outlives_a_command_that_is_killed(tmp_path):
    (script := tmp_path / "waiting.py").write_text(WAITING)
    with subprocess.Popen([sys.executable, script, small("plain")], stdout=subprocess.PIPE) as job:
        assert len({int(job.stdout.readline()) for _ in range(2)}) == 2
        job.kill()
        assert job.communicate(timeout=60)[0] == b""  # each of them holds the pipe open
