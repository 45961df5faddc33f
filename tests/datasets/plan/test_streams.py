"""Compressed files, CSV and kept fields need no reading before the work."""

import gzip
import json
import threading

import pyarrow as pa
import pytest

import raytok
from raytok import DatasetError
from raytok.datasets.backlog import Backlog, Streamed, Task
from raytok.datasets.jobs import encode
from raytok.datasets.plan import streams
from raytok.datasets.readers import jsonl, lines, tape
from raytok.datasets.runner import LocalRunner
from raytok.datasets.shard import tasks
from tests.assets import expected
from tests.hard_text import prose
from tests.jobs import (
    Workers,
    core_of,
    parts,
    read_ids,
    read_rejected,
    read_table,
    run,
    stop_after,
    write_jsonl,
    write_rows,
)
from tests.small_tokenizers import small

TEXTS = [f"{n} " + prose(150, n) for n in range(240)]
SHARDS = {"shard_bytes": 3000}


def compressed(path):
    (packed := path.with_name(path.name + ".gz")).write_bytes(gzip.compress(path.read_bytes()))
    return packed


@pytest.fixture
def inputs(tmp_path):
    """Streams of several shards, of two files and of none, with plain files among them."""
    empty = compressed(write_jsonl(tmp_path / "e.jsonl", []))
    return [
        compressed(write_jsonl(tmp_path / "a.jsonl", TEXTS[:90])),
        write_jsonl(tmp_path / "b.jsonl", TEXTS[90:120]),
        empty,
        write_rows(tmp_path / "c.parquet", [{"text": text} for text in TEXTS[120:125]]),
        *(compressed(write_jsonl(tmp_path / f"{n}.jsonl", TEXTS[n : n + 5])) for n in (125, 130)),
        write_rows(tmp_path / "d.csv", [{"text": text} for text in TEXTS[135:]]),
    ]


def run_on(runner, inputs, out, progress=None, **options):
    return run(inputs, out, runner=runner, progress=progress, **SHARDS, **options)


def threads(count):
    return LocalRunner(core_of(small("plain")), count)


def test_parts_sort_in_order_and_do_not_depend_on_the_workers(inputs, tmp_path, monkeypatch):
    reports = []
    summary = run_on(threads(1), inputs, tmp_path / "one", lambda *both: reports.append(both))
    assert read_ids(tmp_path / "one") == expected(small("plain"), TEXTS)
    assert sorted(parts(tmp_path / "one"))[:2] == ["part-00000.parquet", "part-00000x00001.parquet"]
    assert summary["shards"] > 12 and reports == sorted(reports) and len({*reports[-1]}) == 1
    monkeypatch.setattr(tape, "MAX_HELD_BYTES", 1000)
    for name, runner in ("many", threads(7)), ("pool", Workers(core_of(small("plain")), 1)):
        run_on(runner, inputs, tmp_path / name)
        assert parts(tmp_path / name) == parts(tmp_path / "one")
    assert raytok.count(inputs, tokenizer=small("plain"), **SHARDS)["tokens"] == summary["tokens"]


def test_one_compressed_file_is_read_once_and_keeps_every_thread_busy(tmp_path, out, monkeypatch):
    source = compressed(write_jsonl(tmp_path / "a.jsonl", TEXTS))
    barrier, honest, passed = threading.Barrier(4, timeout=60), tasks.encode_shard, []

    def encode_shard(core, shard, **others):
        if shard.id.cut < 4:
            barrier.wait()
        return honest(core, shard=shard, **others)

    def count_passed(self, block, honest=lines.TextStream.passed):
        passed.append(len(block))
        honest(self, block)

    monkeypatch.setattr(encode, "encode_shard", encode_shard)
    monkeypatch.setattr(lines.TextStream, "passed", count_passed)
    run_on(threads(4), source, out)
    assert read_ids(out) == expected(small("plain"), TEXTS)
    assert sum(passed) == (tmp_path / "a.jsonl").stat().st_size


def test_an_interrupted_job_keeps_the_parts_after_a_stream_that_has_not_ended(inputs, tmp_path):
    inputs[0].write_bytes(inputs[0].read_bytes() + gzip.compress(b"{broken\n"))
    inputs[-1].write_text(inputs[-1].read_text() + "too,many\n")
    options = {"format": "megatron", "skip_bad_rows": True}
    whole = run_on(threads(1), inputs, tmp_path / "whole", **options)
    assert read_rejected(tmp_path / "whole")[0]["line"] == 91
    runner = Workers(core_of(small("plain")), 1)
    for steps in range(1, whole["shards"] + 4, 2):
        with pytest.raises(KeyboardInterrupt):
            run_on(runner, inputs, out := tmp_path / str(steps), stop_after(steps), **options)
        finished = parts(out)
        summary = run_on(threads(2), inputs, out, **options)
        assert summary["resumed_shards"] >= len(finished) // 2 >= steps - 6
        assert parts(out) == parts(tmp_path / "whole") and not (out / "_work").exists()
        assert read_rejected(out) == read_rejected(tmp_path / "whole")

    (out / "part-00000x00002.bin").write_bytes(b"damage")
    assert run_on(threads(2), inputs, out, **options)["resumed_shards"] == whole["shards"] - 1
    assert parts(out) == parts(tmp_path / "whole")


def test_a_stream_that_has_ended_is_not_read_again(inputs, out, monkeypatch):
    with pytest.raises(KeyboardInterrupt):
        run_on(threads(1), inputs, out, stop_after(9))
    read, honest = [], streams._slices
    monkeypatch.setattr(streams, "_slices", lambda s, o: read.append(s.id.number) or honest(s, o))
    run_on(threads(1), inputs, out)
    assert read and 0 not in read and read_ids(out) == expected(small("plain"), TEXTS)


def test_a_stream_that_is_cut_short_is_never_taken_for_whole(tmp_path, out):
    source = compressed(write_jsonl(tmp_path / "a.jsonl", TEXTS * 40))
    source.write_bytes(source.read_bytes()[:-3000])
    for _ in range(2):
        with pytest.raises(DatasetError, match="Truncated"):
            run(source, out, shard_bytes=200_000)
        assert not json.loads((out / "_manifest.json").read_text())["complete"]


@pytest.mark.parametrize(
    ("late", "kind"), [(7, pa.int64()), (0.5, pa.float64()), ("a", pa.large_string())]
)
def test_a_kept_type_that_shows_late_is_that_of_every_part(tmp_path, out, late, kind):
    rows = [{"text": "a" * 1000, "id": n} for n in range(400)] + [{"text": "b", "id": late}]
    source = write_rows(tmp_path / "a.jsonl", rows)
    summary = run(source, out, keep="id", shard_bytes=50_000)
    wanted = [str(row["id"]) if late == "a" else row["id"] for row in rows]
    assert (ids := read_table(out)["id"]).type == kind and ids.to_pylist() == wanted
    assert run(source, out, keep="id", shard_bytes=50_000)["resumed_shards"] == summary["shards"]


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
def test_parts_are_given_the_wider_type_in_place_however_that_is_interrupted(
    tmp_path, name, monkeypatch
):
    monkeypatch.setattr(jsonl, "SAMPLE_BYTES", 500)
    rows = [{"text": text, "id": n} for n, text in enumerate(TEXTS[:60])] + [{"text": "", "id": ""}]
    source = write_rows(tmp_path / "a.jsonl", rows)
    source = compressed(source) if name.endswith(".gz") else source
    calls = []
    run_on(threads(1), source, tmp_path / "whole", lambda *_: calls.append(1), keep="id")
    assert read_table(tmp_path / "whole")["id"].to_pylist() == [str(row["id"]) for row in rows]
    for stop in range(len(calls)):
        with pytest.raises(KeyboardInterrupt):
            run_on(threads(1), source, out := tmp_path / str(stop), stop_after(stop), keep="id")
        names = set(parts(out))

        def check(*_, names=names, out=out):
            assert names <= set(parts(out))

        run_on(threads(2), source, out, check, keep="id")
        assert parts(out) == parts(tmp_path / "whole")


@pytest.mark.parametrize("first", [{"indent": 2}, {"separators": (",\n", ":")}, {}])
def test_objects_may_each_take_several_lines(tmp_path, out, first):
    rows = [{"text": text, "list": [{"a": "}"}, {}]} for text in TEXTS]
    written = [json.dumps(rows[0], **first), *(json.dumps(row, indent=0) for row in rows[1:])]
    (source := tmp_path / "a.json").write_text("\r\n\r\n".join(written))
    assert run(source, out, **SHARDS)["shards"] > 5
    assert read_ids(out) == expected(small("plain"), TEXTS)

    source.write_text((good := "\n".join(written) + "\n") + '{\n"text": 7\n}\n')
    with pytest.raises(DatasetError, match=f'line {good.count(chr(10)) + 1}: "text" is 7'):
        run(source, out, overwrite=True, **SHARDS)


def test_a_worker_joins_a_stream_only_while_that_would_gain():
    def stream(invites):
        return Task("", None, 0, "a", lambda: stream(max(invites - 1, 0)), invites > 0)

    backlog = Backlog([stream(2)])
    assert [backlog.take(slot) for slot in "abcda"] == [0, 1, 2, None, 3]
    assert backlog.take("d", joins_any=True) == 4
    assert backlog.finish(3, Streamed(None, 0, is_end=True)) == 0
    assert backlog.take("a") is None and not backlog
