"""Input and output on an S3 server that the tests start."""

import gzip
import io
import json
import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from functools import partial
from itertools import count

import pyarrow as pa
import pytest
from moto.server import ThreadedMotoServer
from pyarrow import fs

from raytok import DatasetError
from raytok.datasets.jobs.merge import merge
from raytok.datasets.jobs.pack import order
from raytok.datasets.locations import InputFile
from raytok.datasets.output import store
from tests.assets import eventually, expected, sample
from tests.hard_text import prose
from tests.jobs import pack, parts, read_ids, read_megatron, run, write_jsonl, write_rows
from tests.small_tokenizers import small

pytestmark = pytest.mark.slow

TEXTS = [prose(2000, seed) for seed in range(60)]


class Bucket:
    def __init__(self, port):
        self._options = f"endpoint_override=127.0.0.1:{port}&scheme=http&region=us-east-1"
        self._system, _ = fs.FileSystem.from_uri(self.url("") + "&allow_bucket_creation=true")
        self._system.create_dir("bucket")

    def refuses(self, request):
        return False

    def url(self, path):
        return f"s3://key:secret@bucket/{path}?{self._options}"

    def put(self, name, content):
        with self._system.open_output_stream(f"bucket/{name}", compression=None) as file:
            file.write(content)

    def names(self, folder):
        listing = self._system.get_file_info(fs.FileSelector(f"bucket/{folder}", True))
        return sorted(info.base_name for info in listing)

    def read(self, name):
        return self._system.open_input_file(f"bucket/{name}").read()

    def parts(self, folder):
        return {n: self.read(f"{folder}/{n}") for n in self.names(folder) if n.startswith("part-")}


@pytest.fixture(scope="module")
def bucket():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    bucket, honest = Bucket(server.get_host_and_port()[1]), server._server.app

    def app(request, respond):
        if not bucket.refuses(request):
            return honest(request, respond)
        request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
        respond("403 Forbidden", [("Content-Type", "application/xml")])
        return [b"<Error><Code>ExpiredToken</Code><Message>It has expired</Message></Error>"]

    server._server.app = app
    yield bucket
    server.stop()


@pytest.fixture
def source(tmp_path):
    return write_jsonl(tmp_path / "in.jsonl", TEXTS)


def test_files_folders_and_globs_are_read(bucket, tmp_path, out):
    rows = [{"text": text} for text in TEXTS[:9]]
    for name in "data/a.parquet", "other/a.jsonl", "other/a.arrow", "other/a.csv":
        bucket.put(name, write_rows(tmp_path / os.path.basename(name), rows).read_bytes())
    bucket.put("other/a.jsonl.gz", gzip.compress((tmp_path / "a.jsonl").read_bytes()))
    run(
        map(bucket.url, ["data", "o*/*.jsonl*", "other/a.arrow", "other/a.csv"]),
        out,
        shard_bytes=5000,
    )
    assert read_ids(out) == expected(small("plain"), TEXTS[:9] * 5)
    manifest = (out / "_manifest.json").read_text()
    assert '"s3://bucket/other/a.jsonl.gz"' in manifest and "secret" not in manifest


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.csv", "a.arrow", "a.parquet"])
def test_an_input_is_downloaded_once(bucket, tmp_path, out, name, monkeypatch):
    rows = [{"text": os.urandom(2000).hex()} for _ in range(1000)]
    content = write_rows(tmp_path / name.removesuffix(".gz"), rows).read_bytes()
    bucket.put(f"once/{name}", content := gzip.compress(content) if ".gz" in name else content)
    downloaded, honest = [], InputFile.open

    class Counting(io.RawIOBase):
        def __init__(self, file):
            self._file, self.seek, self.tell = file, file.seek, file.tell
            self.readable = self.seekable = lambda: True

        def readinto(self, buffer):
            downloaded.append(self._file.readinto(buffer))
            return downloaded[-1]

    monkeypatch.setattr(InputFile, "open", lambda file: pa.PythonFile(Counting(honest(file)), "r"))
    assert run(bucket.url(f"once/{name}"), out, shard_bytes="2MB")["documents"] == 1000
    assert 0.9 < sum(downloaded) / len(content) < 1.25


def killed_half_way(bucket, folder, *arguments, prelude="pass"):
    program = f"{prelude}; from raytok.cli import main; main()"
    command = [sys.executable, "-c", program, *map(str, arguments), "-o", bucket.url(folder)]
    with subprocess.Popen(command) as job:
        eventually(lambda: sum(name.startswith("part-") for name in bucket.names(folder)) >= 2)
        job.send_signal(signal.SIGKILL)
    assert job.returncode == -signal.SIGKILL
    partial = bucket.parts(folder)
    line = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "parts were done already" in line and "secret" not in line
    whole = bucket.parts(folder)
    assert partial.items() < whole.items()
    assert bucket.names(folder) == ["_manifest.json", *whole]
    return whole


def test_a_job_and_a_pack_that_are_killed_resume_to_the_same_bytes(
    bucket, source, out, tmp_path, monkeypatch
):
    run(source, out, shard_bytes=6000)
    options = "-t", small("plain"), "--shard-bytes", 6000
    assert killed_half_way(bucket, "tokens", "encode", source, *options) == parts(out)

    monkeypatch.setattr(order, "MAX_PILE_WEIGHT", 8000)
    pack(out, tmp_path / "rows", length=64, shuffle=1)
    prelude = "from raytok.datasets.jobs.pack import order; order.MAX_PILE_WEIGHT = 8000"
    options = bucket.url("tokens"), "--length", 64, "--shuffle", 1
    assert killed_half_way(bucket, "rows", "pack", *options, prelude=prelude) == parts(
        tmp_path / "rows"
    )


def test_folders_in_a_bucket_are_appended_to_and_merged(bucket, source, out, tmp_path):
    more = tmp_path / "more.jsonl"
    more.write_text('{"text": "more"}\n{broken')
    for file in source, more:
        run(file, bucket.url("megatron"), format="megatron", append=True, skip_bad_rows=True)
    assert b"{broken" in bucket.read("megatron/_rejected.jsonl")
    run(more, out, format="megatron", skip_bad_rows=True)
    merge([out, bucket.url("megatron")], tmp_path / "all")
    assert read_megatron(tmp_path / "all")[1] == expected(small("plain"), ["more", *TEXTS, "more"])


def test_the_newer_of_two_jobs_takes_a_folder_over(bucket, source, out):
    def intrude(done, total):
        if not done:
            run(source, bucket.url("contested"), overwrite=True)

    with pytest.raises(DatasetError, match=r"cannot see|taken over"):
        run(source, bucket.url("contested"), progress=intrude, max_length=5)
    run(source, out)
    assert bucket.parts("contested") == parts(out)


def test_a_bucket_that_does_not_exist_is_named_without_its_secret(bucket, source):
    with pytest.raises(DatasetError, match="s3://nowhere/x") as error:
        run(source, bucket.url("x").replace("@bucket", "@nowhere"))
    assert "secret" not in str(error.value)


def test_whichever_request_fails_a_job_says_so_and_a_rerun_finishes(
    bucket, tmp_path, out, monkeypatch
):
    source, writes = write_jsonl(tmp_path / "in.jsonl", TEXTS[:2]), []
    run(source, out, shard_bytes=1000)
    monkeypatch.setattr(
        bucket, "refuses", lambda r: writes.append(r["REQUEST_METHOD"] + r["PATH_INFO"])
    )
    run(source, bucket.url("counted"), shard_bytes=1000)
    manifests = [n for n, each in enumerate(writes) if re.fullmatch("PUT.*_manifest.json", each)]
    for failing in {*manifests, *sample(range(len(writes)), 6)}:
        numbers, url = count(), bucket.url(f"fails-{failing}")
        monkeypatch.setattr(bucket, "refuses", lambda _, n=numbers, f=failing: next(n) == f)
        with suppress(DatasetError):
            run(source, url, shard_bytes=1000)
            monkeypatch.setattr(bucket, "refuses", lambda _: False)
            assert json.loads(bucket.read(f"fails-{failing}/_manifest.json"))["complete"], writes[
                failing
            ]
        monkeypatch.setattr(bucket, "refuses", lambda _: False)
        run(source, url, shard_bytes=1000)
        assert bucket.parts(f"fails-{failing}") == parts(out), writes[failing]
    assert len(manifests) >= 2


def test_a_part_that_is_too_large_to_copy_is_committed(bucket, source, out, monkeypatch):
    monkeypatch.setattr(bucket, "refuses", lambda request: "HTTP_X_AMZ_COPY_SOURCE" in request)
    with pytest.raises(DatasetError, match="cannot write"):
        run(source, bucket.url("large"))
    monkeypatch.setattr(store, "MAX_COPY_BYTES", 1000)
    run(source, bucket.url("large")), run(source, out)
    assert bucket.parts("large") == parts(out)


def test_a_missing_object_may_be_a_plain_error_as_on_gcs(bucket, source, monkeypatch):
    honest = store.Store.open

    def open_as_gcs(*arguments):
        try:
            return honest(*arguments)
        except FileNotFoundError:
            raise OSError("google::cloud::Status(NOT_FOUND)") from None

    monkeypatch.setattr(store.Store, "open", open_as_gcs)
    assert run(source, bucket.url("gcs"))["documents"] == len(TEXTS)


def test_an_expired_credential_is_not_called_damage(bucket, source, out, monkeypatch):
    run(source, bucket.url("expired"), format="megatron", append_eod="</s>")
    monkeypatch.setattr(bucket, "refuses", lambda request: "part-" in request["PATH_INFO"])
    for action in partial(pack, length=9), merge:
        with pytest.raises(DatasetError, match=r"cannot read .*part-00000.*(ACCESS_DENIED|403)"):
            action(bucket.url("expired"), out)


@pytest.mark.parametrize("secret", ["hush/hush+1", "hush%2Fhush", "hush?hush#"])
def test_a_secret_reaches_no_message_and_no_manifest(bucket, source, out, secret):
    def url(path):
        return bucket.url(path).replace("secret", secret)

    bucket.put("kept/a.jsonl", source.read_bytes())
    run(url("kept/a.jsonl"), out)
    assert "hush" not in (out / "_manifest.json").read_text()
    for bad in url("nothing"), url("a") + "&oops=1", url("a").replace("s3:", "s4:"):
        for action in partial(run, bad, out), partial(pack, bad, out, length=9):
            with pytest.raises(DatasetError) as error:
                action()
            assert "hush" not in str(error.value)
