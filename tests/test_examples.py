"""Every example runs, as a user would run it, and prints the reference's ids."""

import json
import os
import runpy
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import ClassVar

import pytest
import ray
from starlette.testclient import TestClient

from tests.assets import ROOT, expected, folder

pytestmark = pytest.mark.slow

EXAMPLES = ROOT / "examples"


@pytest.fixture(scope="module")
def environment():
    """One small Ray for all, which is quicker than a private one for each."""
    context = ray.init("local", num_cpus=2, num_gpus=0, include_dashboard=False)
    yield os.environ | {"RAY_ADDRESS": context.address_info["gcs_address"]}
    ray.shutdown()


@pytest.fixture
def run(environment):
    def lines(name):
        command = [sys.executable, EXAMPLES / f"{name}.py"]
        return subprocess.check_output(command, env=environment, text=True).splitlines()

    return lines


def ids_of(text):
    return expected(folder("gpt2"), [text])[0]


def test_each_example_has_a_test():
    assert [
        path.name for path in EXAMPLES.glob("*.py") if f"test_{path.stem}" not in globals()
    ] == []


def test_futures(run):
    assert run("futures") == [f"{ids_of('High water at six.')} High water at six."]


def test_arrow_dataset(run):
    rows = map(json.loads, (EXAMPLES / "tides.jsonl").read_text().splitlines())
    assert run("arrow_dataset") == [str(ids_of(row["text"])) for row in rows]


def test_ranks(run):
    assert run("ranks") == [str([(len(ids_of("The tide is in. " * 20_000)), False)] * 2)]


def test_reranker(run):
    shape, best, *_ = run("reranker")
    assert (shape, best) == ("(3, 64)", "High water is at six.")


def test_chunker(run):
    chunks, rows = zip(*(line.split(" -> ") for line in run("chunker")), strict=True)
    padded = [ids + [0] * (12 - len(ids)) for ids in expected(folder("bert"), chunks)]
    assert list(map(json.loads, rows)) == padded and len(chunks) == 3


def test_rollouts(run):
    assert [line for line in run("rollouts") if "learned" in line] == [
        f"{len(answer) + 6} learned ids: {answer}<|im_end|>Yes.<|im_end|>"
        for answer in ("At six.", "At noon.")
    ]


def test_chat_streaming(run):
    assert run("chat_streaming") == ["At six 🌊"]


def test_ray_data_llm(run):
    lines = sorted(line for line in run("ray_data_llm") if " water -> " in line)
    assert lines == [f"{text} -> {ids_of(text)}" for text in ("High water", "Low water")]


class Model(BaseHTTPRequestHandler):
    """Streams the ids of one answer, as vLLM would."""

    ANSWER = "At six 🌊 END of it"
    prompts: ClassVar = []

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.prompts.append(body["prompt"])
        self.send_response(200 if self.path == "/v1/completions" else 404)
        self.end_headers()
        [ids] = expected(folder("smollm2"), [self.ANSWER])
        choices = [{"token_ids": [token], "finish_reason": None} for token in ids]
        choices[-1]["finish_reason"] = "length"
        events = (f"data: {json.dumps({'choices': [choice]})}\n\n" for choice in choices)
        self.wfile.write("".join(events).encode() + b"data: [DONE]\n\n")


def test_gateway(monkeypatch):
    chat = [{"role": "system", "content": "When?"}]
    with HTTPServer(("127.0.0.1", 0), Model) as model:
        threading.Thread(target=model.serve_forever, daemon=True).start()
        monkeypatch.setenv("UPSTREAM", f"http://127.0.0.1:{model.server_port}")
        monkeypatch.setenv("TOKENIZER", str(folder("smollm2")))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        with TestClient(runpy.run_path(EXAMPLES / "gateway.py")["app"]) as client:
            body = {"messages": chat, "stop": [" END"], "stream": True}
            *events, done = client.post("/v1/chat/completions", json=body).text.split("\n\n")[:-1]
            whole = client.post("/v1/completions", json={"prompt": "High water"}).json()
            refusal = client.post("/v1/completions", json={"prompt": None})
        model.shutdown()
    choices = [json.loads(event.removeprefix("data: "))["choices"][0] for event in events]
    assert "".join(choice["delta"]["content"] for choice in choices) == "At six 🌊"
    assert (choices[-1]["finish_reason"], done) == ("stop", "data: [DONE]")
    assert whole["choices"] == [{"index": 0, "text": Model.ANSWER, "finish_reason": "length"}]
    rendered = "<|im_start|>system\nWhen?<|im_end|>\n<|im_start|>assistant\n"
    assert Model.prompts == expected(folder("smollm2"), [rendered, "High water"])
    assert refusal.status_code == 400
