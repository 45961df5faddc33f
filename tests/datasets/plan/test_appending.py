import json
import os

import pytest

from raytok import DatasetError, SettingsError
from tests.assets import expected
from tests.jobs import (
    parts,
    read_ids,
    read_rejected,
    read_table,
    run,
    snapshot,
    stop_after,
    write_jsonl,
    write_rows,
)
from tests.small_tokenizers import small


@pytest.fixture
def files(tmp_path):
    return [write_jsonl(tmp_path / f"{n}.jsonl", [f"{n} one", f"{n} two"]) for n in "bca"]


def ids_of(names):
    return expected(small("plain"), [f"{name} {word}" for name in names for word in ("one", "two")])


def test_new_files_are_added_and_old_parts_are_left_as_they_are(files, out, tmp_path):
    run(files[0], out, append=True, shard_bytes=1)
    before = {part: part.stat().st_ino for part in out.glob("part-*")}
    files[0].unlink()
    run(files[1], out, append=True, shard_bytes=1)
    for inputs in tmp_path / "*.jsonl", tmp_path / "*.jsonl", files[1]:
        assert run(inputs, out, append=True, shard_bytes=1)["documents"] == 6
        assert read_ids(out) == ids_of("bca")
    assert before.items() < {part: part.stat().st_ino for part in out.glob("part-*")}.items()


def test_an_append_resumes_and_one_that_has_failed_may_be_given_up(files, out):
    run(files[0], out, shard_bytes=1)
    with pytest.raises(KeyboardInterrupt):
        run(files[1], out, append=True, shard_bytes=1, progress=stop_after(1))
    assert run(files[1], out, append=True, shard_bytes=1)["resumed_shards"] == 3
    good = files[2].read_text()
    files[2].write_text(good + "{broken")
    with pytest.raises(DatasetError, match="line 3"):
        run(files[2], out, append=True, shard_bytes=1)
    files[2].write_text(good)
    before = snapshot(out)
    with pytest.raises(DatasetError, match=r"before it changed.*the parts from part-00004 on"):
        run(files[2], out, append=True, shard_bytes=1)
    assert snapshot(out) == before
    for part in sorted(out.glob("part-*"))[4:]:
        part.unlink()
    run(files[2], out, append=True, shard_bytes=1)
    assert read_ids(out) == ids_of("bca")
    assert run(files, out, shard_bytes=1)["resumed_shards"] == 6


def test_rejected_rows_add_up(files, out):
    for file in files:
        file.write_text(file.read_text() + "{broken")
        run(file, out, append=True, skip_bad_rows=True)
    assert [row["file"] for row in read_rejected(out)] == list(map(str, files))


def test_an_append_that_does_not_fit_changes_nothing(files, out, tmp_path):
    run(files[0], out)
    before = parts(out), (out / "_manifest.json").read_text()
    with pytest.raises(DatasetError, match="max_length=None, not 3"):
        run(files[1], out, append=True, max_length=3)
    with pytest.raises(DatasetError, match='no field "text"'):
        run(write_rows(tmp_path / "d.jsonl", [{"body": "x"}]), out, append=True)
    with pytest.raises(SettingsError, match="overwrite"):
        run(files[1], out, append=True, overwrite=True)
    write_jsonl(files[0], ["changed"])
    with pytest.raises(DatasetError, match="before it changed"):
        run(files, out, append=True)
    assert (parts(out), (out / "_manifest.json").read_text()) == before


def test_a_change_shows_even_if_the_size_and_the_time_are_kept(files, out):
    run(files[0], out)
    before = files[0].stat()
    files[0].write_text(files[0].read_text().upper().replace("TEXT", "text"))
    os.utime(files[0], ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(DatasetError, match="before it changed"):
        run(files, out, append=True)


def test_kept_columns_keep_their_type(tmp_path, out):
    def append(name, value):
        run(write_rows(tmp_path / name, [{"text": "a", "n": value}]), out, append=True, keep="n")

    append("a.jsonl", 1.5)
    append("b.jsonl", 2)
    with pytest.raises(DatasetError, match='"n" is string in the new input, and double'):
        append("c.jsonl", "three")
    assert read_table(out)["n"].to_pylist() == [1.5, 2]
    assert json.loads((out / "_manifest.json").read_text())["complete"]


def test_names_sort_whatever_the_count_and_a_file_that_has_grown_is_refused(tmp_path, out):
    rows = [{"id": n, "text": f"{n} " + "tide " * 200} for n in range(10)]
    options = {"append": True, "shard_bytes": 1, "keep": "id"}
    run(write_rows(tmp_path / "a.csv", rows[:7]), out, **options)
    run(write_rows(tmp_path / "b.csv", rows[7:9]), out, **options)
    before = snapshot(out)
    with pytest.raises(DatasetError, match=r"b\.csv before it changed"):
        run(write_rows(tmp_path / "b.csv", rows[7:]), out, **options)
    assert snapshot(out) == before and min(parts(out)) == "part-00000.parquet"
    assert read_table(out)["id"].to_pylist() == list(map(str, range(9)))


def test_a_late_value_that_does_not_fit_is_refused_before_the_folder_is_touched(tmp_path, out):
    run(write_rows(tmp_path / "a.jsonl", [{"text": "a", "n": 1}]), out, keep="n")
    rows, before = [{"text": "a" * 1000, "n": n} for n in [*range(400), "x"]], snapshot(out)
    with pytest.raises(DatasetError, match="in the new input, and int64"):
        run(write_rows(tmp_path / "b.jsonl", rows), out, keep="n", append=True)
    assert snapshot(out) == before
