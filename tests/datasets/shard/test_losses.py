"""Ways in which a job could lose rows, or leave files that a trainer cannot use."""

import os

import pytest

from raytok import DatasetError
from raytok.datasets.jobs.merge import merge
from tests.assets import expected
from tests.hard_text import prose
from tests.jobs import pack, parts, read_megatron, run, write_jsonl, write_rows
from tests.small_tokenizers import small

TEXTS = [prose(200, seed).replace("\n", " ") for seed in range(20)]


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
@pytest.mark.parametrize("later", [TEXTS[:10], TEXTS[::-1], None], ids=["cut", "replaced", "gone"])
def test_an_input_that_changes_during_a_run_stops_it(tmp_path, out, name, later):
    source = write_rows(tmp_path / name, [{"text": text} for text in TEXTS])

    def change(done, total):
        if not done:
            source.unlink()
            later and os.utime(write_rows(source, [{"text": text} for text in later]), (1, 1))

    with pytest.raises(DatasetError, match="changed or removed while the job ran"):
        run(source, out, progress=change, shard_bytes=1000, skip_bad_rows=True)
    assert not parts(out)


@pytest.mark.parametrize("later", ["", '99,"closed" here\n'])
def test_skipping_bad_rows_does_not_skip_all_that_an_open_quote_swallows(tmp_path, out, later):
    rows = "".join(f"{n},tide\n" for n in range(50))
    (source := tmp_path / "a.csv").write_text(f'id,text\n1,a\n2,"open\n{rows}{later}')
    with pytest.raises(DatasetError, match=r"line 3: .* swallows 5\d lines"):
        run(source, out, skip_bad_rows=True)
    source.write_text(f'id,text\n2,"two\nlines" and more\n{rows}')
    assert run(source, out, skip_bad_rows=True)["rejected"] == 1


def test_a_shard_with_no_ids_has_no_flat_files(tmp_path, out):
    source = write_jsonl(tmp_path / "a.jsonl", [None, "", "tide"])
    run(source, out, format="megatron", shard_bytes=1, add_special_tokens=False)
    assert sorted(parts(out)) == ["part-00002.bin", "part-00002.idx"]
    merge(out, tmp_path / "all")
    [_, ids] = rows = read_megatron(tmp_path / "all")[1]
    assert rows == expected(small("plain"), ["", "tide"], False)
    assert pack(out, tmp_path / "rows", length=9, allow_unmarked=True)["tokens"] == len(ids)


def test_a_damaged_part_of_the_right_size_is_written_again(tmp_path, out):
    run(source := write_jsonl(tmp_path / "a.jsonl", TEXTS), out, shard_bytes=1000)
    whole, part = parts(out), out / "part-00001.parquet"
    part.write_bytes(part.read_bytes()[::-1])
    run(source, out, shard_bytes=1000)
    assert parts(out) == whole


def test_a_job_needs_no_posix_fadvise(tmp_path, out, monkeypatch):
    monkeypatch.delattr(os, "posix_fadvise")
    assert run(write_jsonl(tmp_path / "a.jsonl", TEXTS), out)["documents"] == len(TEXTS)
