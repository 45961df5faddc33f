"""Every example runs, as a user would run it, and prints the reference's ids."""

import json
import os
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest
import ray

from tests.assets import ROOT, expected, folder

pytestmark = pytest.mark.slow

EXAMPLES = ROOT / "examples"


@pytest.fixture(scope="module")
def environment():
    """One small Ray for all, which is quicker than a private one for each."""
    context = ray.init("local", num_cpus=2, num_gpus=0, include_dashboard=False)
    yield os.environ | {"RAY_ADDRESS": context.address_info["gcs_address"], "NO_PROXY": "127.0.0.1"}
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


def test_chat_streaming(run):
    assert run("chat_streaming") == ["At six 🌊"]


def test_ray_data_llm(run):
    lines = sorted(line for line in run("ray_data_llm") if " water -> " in line)
    assert lines == [f"{text} -> {ids_of(text)}" for text in ("High water", "Low water")]


class Echo(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200 if self.path == "/v1/completions" else 404)
        self.end_headers()
        self.wfile.write(body)


def test_gateway(environment):
    with (
        HTTPServer(("127.0.0.1", 0), Echo) as model,
        socket.create_server(("127.0.0.1", 0)) as door,
    ):
        threading.Thread(target=model.serve_forever, daemon=True).start()
        command = [
            sys.executable,
            "-m",
            "uvicorn",
            "--fd",
            str(door.fileno()),
            "examples.gateway:app",
        ]
        variables = environment | {"UPSTREAM": f"http://127.0.0.1:{model.server_port}"}
        url = f"http://127.0.0.1:{door.getsockname()[1]}/v1/completions"
        with subprocess.Popen(
            command, cwd=ROOT, env=variables, pass_fds=[door.fileno()]
        ) as gateway:
            try:
                answer, refusal = (
                    httpx.post(url, json=body, timeout=120, trust_env=False)
                    for body in ({"prompt": "High water", "max_tokens": 5}, {"prompt": None})
                )
            finally:
                gateway.terminate()
                model.shutdown()
    assert answer.json() == {"prompt": ids_of("High water"), "max_tokens": 5}
    assert refusal.status_code == 400
