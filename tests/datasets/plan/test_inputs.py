"""Inputs that would be mixed, repeated or left out are refused."""

import shutil

import pytest

from raytok import DatasetError
from tests.jobs import read_ids, read_table, run, write_jsonl, write_rows


@pytest.fixture
def web(tmp_path):
    (web := tmp_path / "web").mkdir()
    write_jsonl(web / "train-0.jsonl", ["a", "b"])
    return web


def test_splits_are_mixed_only_if_their_files_are_named(web, out):
    write_jsonl(web / "Test.jsonl", ["c"])
    for given in web, f"{web}/*.jsonl":
        with pytest.raises(DatasetError, match="holds the splits test and train"):
            run(given, out)
    assert run(sorted(web.iterdir()), out)["documents"] == 3


def test_a_file_is_not_read_twice_under_any_name(web, tmp_path, out):
    (link := tmp_path / "link").symlink_to(web)
    for again in web, web / "train-0.jsonl", link:
        with pytest.raises(DatasetError, match="is given twice"):
            run([web, again], out)


@pytest.mark.parametrize("name", ["more.jsonl.lz4", "part-00001", "more.xlsx", "_more.jsonl"])
def test_a_folder_is_refused_if_data_would_be_left_out(web, out, name):
    write_jsonl(web / name, ["c"])
    with pytest.raises(DatasetError, match=f"{name} may be data, and would be left out"):
        run(web, out)


def test_what_is_kept_beside_data_is_passed_over(web, out):
    for name in "README.md", "LICENSE", "_SUCCESS", "_metadata", "._a.jsonl", "load.py", "a.png":
        (web / name).write_text("no data")
    assert run(web, out)["documents"] == 2


@pytest.mark.parametrize("copy", [shutil.copy, shutil.copy2, shutil.move])
def test_a_copy_of_an_earlier_input_is_not_appended(web, tmp_path, out, copy):
    run(web, out)
    moved, before = copy(web / "train-0.jsonl", tmp_path / "moved.jsonl"), read_ids(out)
    with pytest.raises(DatasetError, match=r"looks like a copy of .*train-0"):
        run(moved, out, append=True)
    assert read_ids(out) == before
    assert (
        run(write_jsonl(tmp_path / "train-0.jsonl", ["c", "d"]), out, append=True)["documents"] == 4
    )


def test_a_kept_column_must_be_in_some_row(tmp_path, out):
    source = write_rows(tmp_path / "a.jsonl", [{"text": "a"}, {"text": "b", "url": None}])
    with pytest.raises(DatasetError, match='no row has the column "ulr"'):
        run(source, out, keep="ulr")
    run(source, out, keep="url")
    assert read_table(out)["url"].to_pylist() == [None, None]


def test_overwriting_is_advised_only_where_it_is_the_remedy(web, tmp_path, out):
    run(web, out)
    new = write_jsonl(tmp_path / "new.jsonl", ["c"])
    for inputs, options, advice in [
        (new, {}, "append=True"),
        ([web, new], {}, "append=True"),
        (new, {"append": True, "max_length": 3}, "append only what fits"),
    ]:
        with pytest.raises(DatasetError, match=advice) as refusal:
            run(inputs, out, **options)
        assert "overwrite" not in str(refusal.value).partition(";")[2]
