"""Inputs from a hub that the tests start."""

import gzip
import json
import re
import subprocess
import sys
import threading
from collections import Counter
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import huggingface_hub
import pytest

from raytok import DatasetError
from raytok.datasets import hub as client
from tests.assets import expected
from tests.hard_text import prose
from tests.jobs import parts, read_ids, run, stop_after, write_rows
from tests.small_tokenizers import small

TOKEN, URL = "hf_s3cret", "hf://datasets/maker/tides"
TEXTS = [prose(300, seed) for seed in range(60)]


class Hub(BaseHTTPRequestHandler):
    """A private dataset. Its server has `commits`, and `limited` counts the 429s still to give."""

    def do_GET(self):
        url = urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        route = (
            r"(?:/api)?/datasets/maker/tides(?:/(revision|tree|paths-info|resolve)/([^/]+)/?(.*))?"
        )
        found = re.fullmatch(route, url.path)
        if not found or self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self.answer(401, b"", {"X-Error-Code": "RepoNotFound"})
        kind, revision, path = map(unquote, found.groups(""))
        if self.server.limited[kind] > 0:
            self.server.limited[kind] -= 1
            return self.answer(429, b"", {"Retry-After": "0"})
        commit = [*self.server.commits][-1] if revision in ("", "main") else revision
        if (files := self.server.commits.get(commit)) is None:
            return self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
        if kind == "resolve":
            return self.download(files[path], commit)
        if kind == "tree":
            depth = ".+" if "recursive=true" in url.query.lower() else "[^/]+"
            pattern = re.escape(f"{path}/" * bool(path)) + depth
            reply = [each for each in entries(files) if re.fullmatch(pattern, each["path"])]
            if not reply:
                return self.answer(404, b"", {"X-Error-Code": "EntryNotFound"})
        elif kind == "paths-info":
            asked = json.loads(body) if body.startswith(b"{") else parse_qs(body.decode())
            reply = [each for each in entries(files) if each["path"] in asked["paths"]]
        else:
            reply = {"id": "maker/tides", "sha": commit}
        return self.answer(200, json.dumps(reply).encode())

    do_HEAD = do_POST = do_GET

    def download(self, content, commit):
        headers = {"X-Repo-Commit": commit, "ETag": sha1(content).hexdigest()}
        if not (wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            return self.answer(200, content, headers)
        return self.answer(
            206, content[int(wanted[1]) : int(wanted[2] or len(content)) + 1], headers
        )

    def answer(self, status, content, headers=None):
        self.send_response(status)
        for header in ((headers or {}) | {"Content-Length": len(content)}).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(content * (self.command != "HEAD"))

    def log_message(self, *_):
        pass


def entries(files):
    for folder in {path.rpartition("/")[0] for path in files} - {""}:
        yield {"type": "directory", "path": folder, "oid": "0" * 40, "size": 0}
    for path, content in files.items():
        yield {"type": "file", "path": path, "oid": sha1(content).hexdigest(), "size": len(content)}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    def push(**texts):
        files = {"README.md": b"# Tides"}
        for name, own in texts.items():
            rows = [{"text": text} for text in own]
            files[f"data/{name}.parquet"] = write_rows(tmp_path / "a.parquet", rows).read_bytes()
            lines = write_rows(tmp_path / "a.jsonl", rows).read_bytes()
            files[f"raw/{name}.jsonl.gz"] = gzip.compress(lines, mtime=0)
        server.commits[commit := sha1(repr(files).encode()).hexdigest()] = files
        return commit

    def forget():
        huggingface_hub.close_session()
        huggingface_hub.HfFileSystem.clear_instance_cache()
        client.file_system.cache_clear()
        sys.modules["raytok.datasets.locations"].file_system.cache_clear()

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.commits, server.limited, server.push = {}, Counter(), push
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(huggingface_hub.utils._http.time, "sleep", lambda seconds: None)
        for variable in {"HF_ENDPOINT": url, "HF_TOKEN": TOKEN, "no_proxy": "127.0.0.1"}.items():
            monkeypatch.setenv(*variable)
        forget()
        yield server
        server.shutdown()
    forget()


@pytest.mark.parametrize("path", ["/data/*.parquet", "@main/data", "/raw/", "/**/?.jsonl.gz"])
def test_files_are_read_at_one_commit_through_rate_limits(hub, out, path):
    commit = hub.push(a=TEXTS[:30], b=TEXTS[30:])
    hub.limited.update(dict.fromkeys(["", "revision", "tree", "paths-info", "resolve"], 2))
    run(URL + path, out, shard_bytes=3000)
    assert read_ids(out) == expected(small("plain"), TEXTS) and not hub.limited["resolve"]
    manifest = (out / "_manifest.json").read_text()
    assert [each["revision"] for each in json.loads(manifest)["inputs"]] == [commit] * 2
    assert TOKEN not in manifest


def test_a_job_resumes_at_its_commit_and_appends_from_the_newest(hub, out, tmp_path, caplog):
    first, glob = hub.push(a=TEXTS[:40]), f"{URL}/data/*.parquet"
    with pytest.raises(KeyboardInterrupt):
        run(glob, out, shard_bytes=2000, progress=stop_after(2))
    hub.push(a=TEXTS[:40][::-1], b=TEXTS[40:])
    assert run(glob, out, shard_bytes=2000)["resumed_shards"] and first in caplog.text
    run(f"{URL}@{first}/data/a.parquet", tmp_path / "unbroken", shard_bytes=2000)
    assert parts(out) == parts(tmp_path / "unbroken")

    with pytest.raises(DatasetError, match=r"a\.parquet before it changed"):
        run(glob, out, shard_bytes=2000, append=True)
    hub.push(a=TEXTS[:40], b=TEXTS[40:])
    run(glob, out, shard_bytes=2000, append=True)
    assert read_ids(out) == expected(small("plain"), TEXTS)


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("hf://maker/tides/a.parquet", "expected hf://datasets/OWNER/NAME"),
        ("hf://datasets/maker/other/data", "(?i)repository not found"),
        (f"{URL}@v9/data", "(?i)revision not found"),
        (f"{URL}/data/c.parquet", "no such file"),
        (f"{URL}/data/*.csv", "no input files"),
        (f"{URL}/data", "splits test and train"),
    ],
)
def test_what_is_not_there_is_named(hub, out, url, message):
    hub.push(train=TEXTS, test=TEXTS)
    with pytest.raises(DatasetError, match=message):
        run(url, out)


def test_a_rate_limit_that_never_ends_is_an_error_and_the_hub_is_no_output(hub, out):
    hub.push(a=TEXTS)
    with pytest.raises(DatasetError, match="only for the input"):
        run(f"{URL}/data", f"{URL}/out")
    hub.limited[""] = 1000
    with pytest.raises(DatasetError, match="429"):
        run(f"{URL}/data", out)


@pytest.mark.slow
def test_a_pools_workers_read_it_too(hub, out):
    hub.push(a=TEXTS[:30], b=TEXTS[30:])
    command = ["encode", f"{URL}/data", "-t", small("plain"), "-o", out, "--cpu-workers", "1"]
    subprocess.run([sys.executable, "-m", "raytok", *command], check=True)
    assert read_ids(out) == expected(small("plain"), TEXTS)
