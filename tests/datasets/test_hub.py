"""Inputs from a hub that the tests start."""

import gzip
import json
import random
import re
import subprocess
import sys
import threading
from collections import Counter, defaultdict
from contextlib import contextmanager
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote, urlsplit

import huggingface_hub
import pyarrow as pa
import pytest

from raytok import DatasetError
from raytok.datasets import hub as client
from raytok.datasets import hub_files, locations
from tests.assets import expected
from tests.file_bytes import COMPRESSORS, ipc, jsonl, parquet
from tests.hard_text import prose
from tests.jobs import parts, read_ids, read_table, run, stop_after, write_rows
from tests.small_tokenizers import small

TOKEN, URL = "hf_s3cret", "hf://datasets/maker/tides"
TEXTS = [prose(300, seed) for seed in range(60)]


class Hub(BaseHTTPRequestHandler):
    """A private dataset. Its server has `commits`, the statuses that are still to be given to each
    kind of request in `failures`, and the counts of `requests`. It may redirect to a `storage`."""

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
        self.server.requests[kind] += 1
        if self.server.failures[kind]:
            return self.answer(self.server.failures[kind].pop(), b"", {"Retry-After": "0"})
        commit = [*self.server.commits][-1] if revision in ("", "main") else revision
        if (files := self.server.commits.get(commit)) is None:
            return self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
        if kind == "resolve" and (storage := self.server.storage):
            return self.answer(302, b"", {"Location": storage.sign(files[path], path)})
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
        sent = content[: self.server.breaks_off_at if status == 206 else None]
        if self.command != "HEAD":
            self.server.bytes_sent += len(content) * (status == 206)
            self.wfile.write(sent)

    def log_message(self, *_):
        pass


class Storage(Hub):
    """Serves the addresses in its server's `signed`, to those who do not show it their token."""

    def do_GET(self):
        self.server.requests["download"] += 1
        if "Authorization" in self.headers:
            return self.answer(400, b"")
        if self.path not in self.server.signed:
            return self.answer(403, b"")
        return self.download(self.server.signed[self.path], "")


@contextmanager
def serving(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.requests, server.bytes_sent, server.breaks_off_at = Counter(), 0, None
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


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
        return push_files(files)

    def push_files(files):
        commit = sha1(repr(files).encode()).hexdigest()
        server.commits[commit] = files
        return commit

    def forget():
        huggingface_hub.close_session()
        huggingface_hub.HfFileSystem.clear_instance_cache()
        client.file_system.cache_clear()
        locations.file_system.cache_clear()
        hub_files._pieces.clear()
        hub_files._addresses.clear()

    with serving(Hub) as server:
        server.commits, server.failures, server.storage = {}, defaultdict(list), None
        server.push, server.push_files = push, push_files
        url, constants = server.url, huggingface_hub.constants
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(huggingface_hub.utils._http.time, "sleep", lambda seconds: None)
        for variable in {"HF_ENDPOINT": url, "HF_TOKEN": TOKEN, "no_proxy": "127.0.0.1"}.items():
            monkeypatch.setenv(*variable)
        forget()
        yield server
    forget()


@pytest.fixture
def storage(hub, monkeypatch):
    def sign(content, path):
        address = f"/{quote(path)}?signature={hub.requests['resolve']}"
        server.signed[address] = content
        return server.url + address

    monkeypatch.setattr(hub_files, "LARGE_FILE_BYTES", 0)
    with serving(Storage) as server:
        hub.storage, server.signed, server.sign = server, {}, sign
        yield server


@pytest.mark.parametrize(
    ("path", "status"),
    [("/data/*.parquet", 429), ("@main/data", 502), ("/raw/", 503), ("/**/?.jsonl.gz", 429)],
)
def test_files_are_read_at_one_commit_while_the_hub_is_busy_or_down(hub, out, path, status):
    commit = hub.push(a=TEXTS[:30], b=TEXTS[30:])
    for kind in "", "revision", "tree", "paths-info":
        hub.failures[kind] = [status] * 3
    hub.failures["resolve"] = [status] * 8  # the client by itself gives up after five
    run(URL + path, out, shard_bytes=3000)
    assert read_ids(out) == expected(small("plain"), TEXTS) and not hub.failures["resolve"]
    manifest = (out / "_manifest.json").read_text()
    assert [each["revision"] for each in json.loads(manifest)["inputs"]] == [commit] * 2
    assert TOKEN not in manifest


def noise(count, size, seed=0):
    generator = random.Random(seed)
    return [generator.randbytes(size // 2).hex() for _ in range(count)]


LARGE = pa.table({"id": range(300), "text": noise(300, 4000), "url": noise(300, 40, 1)})
LARGE_FILES = {
    "groups.parquet": lambda: parquet(LARGE, row_group_size=10),
    "one group.parquet": lambda: parquet(LARGE),
    "file.arrow": lambda: ipc(LARGE, pa.ipc.new_file),
    "stream.arrow": lambda: ipc(LARGE, pa.ipc.new_stream),
    "a.jsonl": lambda: jsonl(LARGE.to_pylist()).encode(),
    "a.csv": lambda: LARGE.to_pandas().to_csv().encode(),
    **{
        f"a.jsonl.{name}": lambda compress=compress: compress(LARGE_FILES["a.jsonl"]())
        for name, compress in COMPRESSORS.items()
    },
}


@pytest.mark.parametrize("name", LARGE_FILES)
def test_a_file_is_downloaded_once_in_a_few_requests(hub, out, name):
    content = LARGE_FILES[name]()
    hub.push_files({name: content})
    run(f"{URL}/{name}", out, shard_bytes=800_000, keep=() if "jsonl" in name else "id")
    assert read_ids(out) == expected(small("plain"), LARGE["text"].to_pylist())
    assert "jsonl" in name or list(map(int, read_table(out)["id"].to_pylist())) == [*range(300)]
    assert hub.requests["resolve"] <= 5
    assert hub.bytes_sent <= len(content) + 2 * 2**16  # its ends, or a glance at each cut


def test_a_large_column_that_is_not_read_is_not_downloaded(hub, out, monkeypatch):
    monkeypatch.setattr(hub_files, "MAX_GAP_BYTES", 100_000)
    content = parquet(LARGE, row_group_size=100)
    hub.push_files({"a.parquet": content})
    run(f"{URL}/a.parquet", out, column="url", keep="id")
    assert read_ids(out) == expected(small("plain"), LARGE["url"].to_pylist())
    assert hub.bytes_sent < len(content) / 10


def test_the_hub_is_asked_once_for_a_file_that_its_storage_has(hub, storage, out):
    hub.push_files({f"{n}.parquet": parquet(LARGE[n::3], row_group_size=5) for n in range(3)})
    assert run(URL, out, shard_bytes=50_000)["shards"] > 20
    texts = [text for n in range(3) for text in LARGE["text"].to_pylist()[n::3]]
    assert read_ids(out) == expected(small("plain"), texts)
    assert hub.requests["resolve"] == 3 and storage.requests["download"] > 20


def test_an_address_that_has_expired_is_no_error(hub, storage, out):
    hub.push(a=TEXTS)
    run(f"{URL}/data/a.parquet", out.with_name("first"))
    storage.signed.clear()
    run(f"{URL}/data/a.parquet", out)
    assert read_ids(out) == expected(small("plain"), TEXTS) and hub.requests["resolve"] == 2


def test_listing_takes_no_request_for_each_file(hub, out):
    hub.push_files({f"data/{n:02}.jsonl": jsonl([{"text": TEXTS[n]}]).encode() for n in range(60)})
    run(f"{URL}/data", out)
    assert read_ids(out) == expected(small("plain"), TEXTS)
    assert hub.requests.pop("resolve") == 60 and hub.requests.total() < 10


@pytest.mark.parametrize("path", ["data/a.parquet", "raw/a.jsonl.gz"])
def test_a_download_that_breaks_off_carries_on_while_it_gains(hub, out, path):
    hub.push(a=TEXTS)
    hub.breaks_off_at = 0
    with pytest.raises(DatasetError, match="keeps breaking off"):
        run(f"{URL}/{path}", out)
    hub.breaks_off_at = 500
    run(f"{URL}/{path}", out)
    assert read_ids(out) == expected(small("plain"), TEXTS)


@pytest.mark.parametrize("path", ["p-[0-1] a#.jsonl", "p-[!2]*", "p-0 a#.jsonl,p-1 ??.jsonl"])
def test_names_and_globs_are_as_on_a_disk(hub, out, path):
    hub.push_files({f"p-{n} a#.jsonl": jsonl([{"text": TEXTS[n]}]).encode() for n in range(3)})
    run([f"{URL}/{each}" for each in path.split(",")], out)
    assert read_ids(out) == expected(small("plain"), TEXTS[:2])


def test_a_whole_dataset_is_its_default_config(hub, out):
    card = """---
configs:
- config_name: sample
  data_files: sample/*
- config_name: default
  data_files:
  - split: train
    path: data/*/*
---
"""
    rows = [{"text": text} for text in TEXTS]
    files = {"data/2024/a.jsonl": jsonl(rows), "sample/a.jsonl": jsonl(rows[:5]), "README.md": card}
    hub.push_files({name: content.encode() for name, content in files.items()})
    run(URL, out)
    assert read_ids(out) == expected(small("plain"), TEXTS)
    assert run(f"{URL}/sample", out, overwrite=True)["documents"] == 5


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
    hub.failures[""] = [429] * 1000
    with pytest.raises(DatasetError, match="429"):
        run(f"{URL}/data", out)


@pytest.mark.slow
def test_a_pools_workers_read_it_too(hub, out):
    hub.push(a=TEXTS[:30], b=TEXTS[30:])
    command = ["encode", f"{URL}/data", "-t", small("plain"), "-o", out, "--cpu-workers", "1"]
    subprocess.run([sys.executable, "-m", "raytok", *command], check=True)
    assert read_ids(out) == expected(small("plain"), TEXTS)
