"""What earlier releases wrote still opens. `stored/format-1` was written by commit c05585e, and
its folder `c921e2d` by that commit.
"""

import json
import os
import pickle
import shutil
from functools import partial
from pathlib import Path

import pytest

from raytok import DatasetError
from raytok.datasets.jobs.inspect import inspect
from raytok.datasets.jobs.merge import merge
from raytok.datasets.output.finished import Finished
from tests.assets import expected, oracle
from tests.jobs import (
    A,
    U,
    pack,
    parts,
    read_ids,
    read_megatron,
    read_table,
    run,
    write_jsonl,
    write_rows,
)

STORED = Path(__file__).parent / "stored/format-1"
LATER = STORED / "c921e2d"
TEXTS = [json.loads(line)["text"] for line in (STORED / "tides.jsonl").read_text().splitlines()]


def wanted():
    return [[*ids, oracle(STORED).token_to_id("</s>")] for ids in expected(STORED, TEXTS)]


def copy_of(name, tmp_path, source="tides.jsonl"):
    """An old folder and its input, as if the job had run here."""
    source = Path(shutil.copy(STORED / source, tmp_path))
    out = shutil.copytree(STORED / name, tmp_path / "out")
    manifest = json.loads((out / "_manifest.json").read_text())
    manifest["inputs"][0] |= {"name": str(source), "modified_ns": source.stat().st_mtime_ns}
    (out / "_manifest.json").write_text(json.dumps(manifest))
    return source, out


def test_an_old_job_that_was_killed_half_way_resumes(tmp_path):
    source, out = copy_of("unfinished", tmp_path)
    summary = run(source, out, STORED, shard_bytes=250, append_eod="</s>")
    assert (summary["shards"], summary["resumed_shards"]) == (2, 1)
    assert read_ids(out) == wanted()


@pytest.mark.parametrize("kind", ["parquet", "megatron"])
def test_a_job_carries_on_in_an_old_folder(tmp_path, kind):
    source, out = copy_of(kind, tmp_path)
    os.remove(min(out.glob("part-00001.*")))
    summary = run(source, out, STORED, format=kind, shard_bytes=250, append_eod="</s>")
    assert (summary["shards"], summary["resumed_shards"]) == (2, 1)
    if kind == "megatron":
        merge(out, tmp_path / "all")
    assert (read_ids(out) if kind == "parquet" else read_megatron(tmp_path / "all")[1]) == wanted()


def test_an_old_folder_merges(tmp_path):
    merge(STORED / "megatron", tmp_path / "all")
    assert read_megatron(tmp_path / "all")[1] == wanted()


@pytest.mark.parametrize("kind", ["parquet", "megatron"])
def test_an_old_folder_is_packed(tmp_path, kind):
    pack(STORED / kind, tmp_path, length=10**4)
    assert read_ids(tmp_path) == [[token_id for ids in wanted() for token_id in ids]]


def test_an_old_folder_is_appended_to(tmp_path):
    _, out = copy_of("parquet", tmp_path)
    again = write_jsonl(tmp_path / "again.jsonl", TEXTS)
    run(again, out, STORED, append=True, shard_bytes=250, append_eod="</s>")
    assert read_ids(out) == wanted() * 2


def test_old_pickled_ids_load():
    assert [pickle.loads((STORED / "ids.pickle").read_bytes())] == expected(STORED, ["the tide"])


@pytest.mark.parametrize(
    ("name", "source", "options"),
    [
        ("text", "tides", {"append_eod": "</s>", "shard_bytes": 250}),
        ("chats", "chats", {"column": "messages", "labels": "assistant", "shard_bytes": 200}),
    ],
)
def test_a_later_folder_resumes_to_the_same_rows(tmp_path, name, source, options):
    source, out = copy_of(f"c921e2d/{name}", tmp_path, f"c921e2d/{source}.jsonl")
    os.remove(out / "part-00001.parquet")
    assert run(source, out, LATER, **options)["resumed_shards"] == 1
    assert read_table(out) == read_table(LATER / name)


@pytest.mark.parametrize("name", ["text", "chats", "answers", "rows", "rows/validation"])
def test_a_later_folder_is_inspected(name):
    assert inspect(Finished.at(LATER / name), None, 1)["tokens"] == sum(
        map(len, read_ids(LATER / name))
    )


def test_a_later_folder_is_packed_to_the_same_rows(out):
    pack(LATER / "text", out, length=32, shuffle=1)
    assert read_table(out) == read_table(LATER / "shuffled")


@pytest.mark.parametrize(
    ("name", "options"),
    [("answers", {"prompt_column": "prompt"}), ("forged", {"column": "messages"})],
)
def test_rows_made_under_two_rules_are_never_mixed(tmp_path, name, options):
    source, out = copy_of(f"c921e2d/{name}", tmp_path, f"c921e2d/{name}.jsonl")
    (more := tmp_path / "more.jsonl").write_text(source.read_text().splitlines()[1])
    for inputs, append in (source, False), (more, True):
        with pytest.raises(DatasetError, match=r"earlier release.* would not have the same ids"):
            run(inputs, out, LATER, append=append, **options)
    assert parts(out) == parts(LATER / name)
    run(source, tmp_path / "new", LATER, **options)
    if name == "answers":
        with pytest.raises(DatasetError, match="ends its completions with EOS"):
            pack([out, tmp_path / "new"], tmp_path / "rows", length=99)


def test_text_is_appended_to_even_if_its_input_is_gone_but_chats_are_not(tmp_path):
    for name, source, row, options in [
        ("text", "tides", {"text": "ebb"}, {"append_eod": "</s>", "shard_bytes": 250}),
        (
            "chats",
            "chats",
            {"messages": [U("a"), A("b")]},
            {"column": "messages", "labels": "assistant", "shard_bytes": 200},
        ),
    ]:
        (here := tmp_path / name).mkdir()
        source, out = copy_of(f"c921e2d/{name}", here, f"c921e2d/{source}.jsonl")
        append = partial(
            run, write_rows(here / "more.jsonl", [row]), out, LATER, append=True, **options
        )
        if name == "chats":
            source.rename(here / "away")
            with pytest.raises(DatasetError, match="or its input is gone"):
                append()
            (here / "away").rename(source)
        else:
            source.unlink()
        assert append()["documents"] == len(read_ids(LATER / name)) + 1


def test_a_validation_split_inside_an_old_folder_is_not_left_to_leak(tmp_path):
    out = shutil.copytree(LATER / "rows", tmp_path / "rows")
    with pytest.raises(DatasetError, match="overwrite"):
        pack(LATER / "text", out, length=32, validation=0.2)
    pack(LATER / "text", out, length=32, validation=0.5, overwrite=True)
    assert not list(out.glob("validation/*")) and read_ids(tmp_path / "rows-validation")
