import json
import re
import signal
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from raytok.cli import app
from raytok.engines.cascade import Cascade
from raytok.rows import Rows
from tests.assets import eventually, expected, folder
from tests.datasets.jobs import parts, read_ids, read_megatron, read_table, run, write_jsonl
from tests.hard_text import prose
from tests.small_tokenizers import small

RAYTOK = [sys.executable, "-m", "raytok"]
TEXTS = ["the tide", "", "comes in twice a day"]


@pytest.fixture
def source(tmp_path):
    return write_jsonl(tmp_path / "in.jsonl", TEXTS)


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def imported_by(*arguments):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", *RAYTOK[1:], *arguments],
        capture_output=True,
        text=True,
        check=True,
    )
    return result.stdout, set(re.findall(r"\| +(\w+)$", result.stderr, re.MULTILINE))


def test_a_small_job_needs_no_ray_and_closes_with_its_counts(source, tmp_path):
    line, modules = imported_by(
        "encode", source, "--tokenizer", small("plain"), "--output", tmp_path / "out"
    )
    wanted = expected(small("plain"), TEXTS)
    assert read_ids(tmp_path / "out") == wanted
    assert re.match(
        rf"3 documents, {sum(map(len, wanted))} tokens, [\d.]+ MB/s, engines: cpu 28 B", line
    )
    assert "tokenizers" in modules and "ray" not in modules


def test_help_imports_nothing_heavy():
    text, modules = imported_by("encode", "--help")
    assert "--append-eod" in text and not modules & {"ray", "pyarrow", "numpy", "tokenizers"}


def test_a_mistake_is_one_line_with_no_traceback(source, tmp_path):
    command = [
        *RAYTOK,
        "encode",
        source,
        "-t",
        small("plain"),
        "-o",
        tmp_path / "out",
        "--column",
        "body",
    ]
    result = subprocess.run(command, capture_output=True, text=True)
    message = f'raytok: {source} line 1: no field "body" (it has "text"); pass --column\n'
    assert (result.returncode, result.stderr) == (2, message)


def test_keep_takes_a_list_and_may_be_repeated(tmp_path):
    (tmp_path / "in.csv").write_text("a,b,c,text\n1,2,3,x\n")
    options = ["--keep", "a,b", "--keep", "text"]
    invoke("encode", tmp_path / "in.csv", "-t", small("plain"), "-o", tmp_path / "out", *options)
    assert read_table(tmp_path / "out").column_names == ["a", "b", "text", "input_ids"]


def test_megatron_parts_are_written_and_merged(source, tmp_path):
    options = ["--format", "megatron", "--shard-bytes", 1, "--no-add-special-tokens"]
    invoke("encode", source, "-t", small("plain"), "-o", tmp_path / "out", *options)
    assert invoke("merge", tmp_path / "out", tmp_path / "all").stdout.startswith("3 documents")
    assert read_megatron(tmp_path / "all")[1] == expected(small("plain"), TEXTS, False)


def test_the_same_command_carries_on_after_ctrl_c_and_after_kill_9(tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", [prose(2000, seed) for seed in range(1500)])
    out, finished = tmp_path / "out", 0
    command = [*RAYTOK, "encode", source, "-t", small("plain"), "-o", out, "--shard-bytes", "10000"]
    for blow, workers in (signal.SIGINT, "1"), (signal.SIGKILL, "2"):
        with subprocess.Popen(
            [*command, "--cpu-workers", workers], stderr=subprocess.PIPE, text=True
        ) as driver:
            eventually(lambda least=finished + 5: len(list(out.glob("part-*"))) > least)
            driver.send_signal(blow)
            assert driver.wait() != 0
            assert blow == signal.SIGKILL or "Traceback" not in driver.stderr.read()
        finished = len(parts(out))
    line = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert f"{finished} parts were done already" in line
    run(source, tmp_path / "unbroken", shard_bytes=10_000)
    assert parts(out) == parts(tmp_path / "unbroken") and len(parts(out)) > finished


def test_verify_passes_an_exact_engine(source, monkeypatch):
    monkeypatch.setenv("RAYTOK_CUDA_EMULATOR", "1")
    result = invoke("verify", source, "-t", small("plain"), "--engine", "cuda")
    assert result.exit_code == 0 and "cuda-emulated engine equals the reference" in result.stdout


def test_verify_shows_the_first_difference_in_context_and_exits_with_1(source, monkeypatch):
    def encode(self, documents, options, honest=Cascade.encode):
        rows = honest(self, documents, options)
        return Rows(rows.ids[:-1], rows.offsets.clip(max=len(rows.ids) - 1))

    monkeypatch.setattr(Cascade, "encode", encode)
    result = invoke("verify", source, "-t", folder("gpt2"))
    assert result.exit_code == 1
    assert f"{source} line 3: the ids differ at token 4, after 'comes in twice a'" in result.stdout
    assert "reference: [1110] ['Ġday']" in result.stdout


def test_capabilities_say_which_engine_serves_and_why(monkeypatch):
    monkeypatch.setenv("RAYTOK_CUDA_EMULATOR", "1")
    report = json.loads(invoke("capabilities", "--json", "-t", folder("t5")).stdout)
    assert (
        report["versions"]["tokenizers"].startswith("0.23") and report["settings"]["cuda_emulator"]
    )
    assert (
        report["devices"] == {"cuda": "emulator"} and report["tokenizer"]["engine"] == "reference"
    )
    assert "Unigram" in report["tokenizer"]["refusals"]["cuda"]


def test_capabilities_notice_a_config_that_disagrees_about_bos():
    assert (
        "config_disagrees_about_bos: True"
        in invoke("capabilities", "-t", folder("deepseek_v3")).stdout
    )
