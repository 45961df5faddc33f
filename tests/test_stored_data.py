"""What earlier releases wrote still opens. In `stored/`, commit c05585e wrote `format-1`, c921e2d
wrote its folder of that name, and 3b06968 wrote `format-2`. The inputs of `format-3` are in that.
"""

import json
import os
import pickle
import shutil
from pathlib import Path

import pytest

import raytok
from raytok import DatasetError
from raytok.datasets.jobs.merge import merge
from tests.assets import expected, oracle
from tests.jobs import (
    A,
    U,
    pack,
    parts,
    read_ids,
    read_megatron,
    read_rejected,
    read_table,
    run,
    snapshot,
    stop_after,
    write_jsonl,
    write_rows,
)

STORED = Path(__file__).parent / "stored"
FIRST, LATER, SECOND, THIRD = (
    STORED / name for name in ("format-1", "format-1/c921e2d", "format-2", "format-3")
)
TEXTS = [json.loads(line)["text"] for line in (FIRST / "tides.jsonl").read_text().splitlines()]
TIDES = [f"the tide is in at {n}" for n in range(26)]
TEXT = {"append_eod": "</s>", "shard_bytes": 250}
CHATS = {"column": "messages", "labels": "assistant", "shard_bytes": 200}
FINISHED = [
    path.parent
    for path in sorted(STORED.rglob("_manifest.json"))
    if json.loads(path.read_text())["complete"] and any(path.parent.glob("*.parquet"))
]


def ended(tokenizer, texts):
    return [[*ids, oracle(tokenizer).token_to_id("</s>")] for ids in expected(tokenizer, texts)]


def copy_of(folder, tmp_path, inputs=None):
    """Returns the inputs of a stored folder and a copy of it, as if the job had run here."""
    out = shutil.copytree(folder, tmp_path / folder.name)
    manifest, sources = json.loads((out / "_manifest.json").read_text()), []
    for each in manifest["inputs"]:
        source = (inputs or folder.parent) / os.path.basename(each["name"])
        each["name"] = str(source)
        if "modified_ns" in each:
            each["modified_ns"] = source.stat().st_mtime_ns
        sources.append(source)
    (out / "_manifest.json").write_text(json.dumps(manifest))
    return sources, out


@pytest.mark.parametrize("folder", FINISHED, ids=lambda path: str(path.relative_to(STORED)))
def test_a_finished_folder_of_any_version_is_inspected(folder):
    report = raytok.inspect(folder, tokenizer=LATER)
    assert report["tokens"] == sum(map(len, read_ids(folder))) > 0


@pytest.mark.parametrize("version", [FIRST, SECOND, THIRD], ids=lambda path: path.name)
def test_a_folder_of_any_version_merges_and_packs(version, tmp_path, out):
    merge(version / "megatron", tmp_path / "all")
    assert read_megatron(tmp_path / "all")[1] == ended(version, TEXTS)
    pack(version / "megatron", out, length=10**4)
    assert read_ids(out) == [[token for ids in ended(version, TEXTS) for token in ids]]


@pytest.mark.parametrize(("version", "rows"), [(LATER, "shuffled"), (SECOND, "rows")])
def test_an_older_folder_is_packed_to_the_same_rows(version, rows, out):
    pack(version / "text", out, length=32, shuffle=1)
    assert read_table(out) == read_table(version / rows)


def test_old_pickled_ids_load():
    assert [pickle.loads((FIRST / "ids.pickle").read_bytes())] == expected(FIRST, ["the tide"])


@pytest.mark.parametrize(
    ("folder", "options"),
    [(FIRST / "unfinished", TEXT), (LATER / "text", TEXT), (LATER / "chats", CHATS)],
)
def test_a_job_does_not_carry_on_in_version_1_but_may_overwrite_it(tmp_path, folder, options):
    [source], out = copy_of(folder, tmp_path)
    (out / "_lock").unlink(missing_ok=True)
    (more := tmp_path / "more.jsonl").write_text(source.read_text().splitlines()[1])
    before = snapshot(out)
    for inputs, append in (source, False), (more, True):
        with pytest.raises(DatasetError, match=r"earlier release.*overwrite=True"):
            run(inputs, out, folder.parent, append=append, **options)
    assert snapshot(out) == before
    run(source, out, folder.parent, overwrite=True, **options)
    run(source, tmp_path / "new", folder.parent, **options)
    assert parts(out) == parts(tmp_path / "new")


def test_completions_with_and_without_an_eos_are_not_packed_together(tmp_path, out):
    run(LATER / "answers.jsonl", tmp_path / "new", LATER, prompt_column="prompt")
    with pytest.raises(DatasetError, match="ends its completions with EOS"):
        pack([LATER / "answers", tmp_path / "new"], out, length=99)


def test_a_validation_split_inside_a_folder_of_version_1_is_not_left_to_leak(tmp_path):
    out = shutil.copytree(LATER / "rows", tmp_path / "rows")
    with pytest.raises(DatasetError, match="overwrite"):
        pack(LATER / "text", out, length=32, validation=0.2)
    pack(LATER / "text", out, length=32, validation=0.5, overwrite=True)
    assert not list(out.glob("validation/*")) and read_ids(tmp_path / "rows-validation")


@pytest.mark.parametrize("version", [SECOND, THIRD], ids=lambda path: path.name)
@pytest.mark.parametrize("stop", [0, 2, 4])
def test_an_unfinished_folder_resumes_around_its_parts_and_is_appended_to(tmp_path, version, stop):
    """It lacks a shard in the middle of a stream, one of a plain file, and a stream's end."""
    sources, out = copy_of(version / "unfinished", tmp_path, SECOND)
    options = {"shard_bytes": 90, "skip_bad_rows": True, "append_eod": "</s>"}
    with pytest.raises(KeyboardInterrupt):
        run(sources, out, SECOND, progress=stop_after(stop), **options)
    assert run(sources, out, SECOND, **options)["resumed_shards"] >= 6
    assert read_ids(out) == ended(SECOND, TIDES)
    assert [row["line"] for row in read_rejected(out)] == [3, 4]
    run(SECOND / "tides.jsonl", out, SECOND, append=True, **options)
    assert read_ids(out) == ended(SECOND, TIDES + TEXTS)
    assert parts(version / "unfinished").items() < parts(out).items()


@pytest.mark.parametrize(
    ("old", "new"), [(", 213]", ", 214]"), ('"extents": [4]', '"extents": [3]')]
)
def test_a_stream_that_version_2_has_cut_otherwise_is_refused(tmp_path, old, new):
    sources, out = copy_of(SECOND / "unfinished", tmp_path)
    journal = out / "_work/journal.jsonl"
    journal.write_text(journal.read_text().replace(old, new))
    before = snapshot(out)
    with pytest.raises(DatasetError, match=r"laid the input out otherwise.*overwrite=True"):
        run(sources, out, SECOND, shard_bytes=90, skip_bad_rows=True, append_eod="</s>")
    assert snapshot(out) == before


def test_an_unfinished_pack_of_version_2_resumes(tmp_path):
    _, out = copy_of(SECOND / "unfinished-rows", tmp_path)
    copy_of(SECOND / "unfinished-rows-validation", tmp_path)
    options = {"length": 32, "shuffle": 1, "validation": 0.4}
    assert pack(SECOND / "text", out, **options)["resumed_shards"] == 1
    pack(SECOND / "text", tmp_path / "new", **options)
    for split in "", "-validation":
        assert read_ids(Path(f"{out}{split}")) == read_ids(tmp_path / f"new{split}")


def test_a_lost_part_of_version_2_is_written_again(tmp_path):
    sources, out = copy_of(SECOND / "text", tmp_path)
    os.remove(out / "part-00001.parquet")
    assert run(sources, out, SECOND, **TEXT)["resumed_shards"] == 1
    assert read_table(out) == read_table(SECOND / "text")


@pytest.mark.parametrize(
    ("name", "shard_bytes", "texts"),
    [
        ("appended", 150, TIDES[14:] + TEXTS),
        ("two-widths", 1, ["the tide " * 400] * 2 + ["ebb", "flood"]),
    ],
)
def test_a_folder_of_version_2_is_appended_to_again(tmp_path, name, shard_bytes, texts):
    sources, out = copy_of(SECOND / name, tmp_path)
    before = snapshot(out)
    run(sources, out, SECOND, shard_bytes=shard_bytes)
    assert snapshot(out) == before
    pack(out, tmp_path / "rows", length=10**4, allow_unmarked=True)
    assert read_ids(tmp_path / "rows") == [[t for ids in expected(SECOND, texts) for t in ids]]
    more = write_rows(tmp_path / "more.csv", [{"text": text} for text in TIDES])
    run(more, out, SECOND, append=True, shard_bytes=shard_bytes)
    assert read_ids(out) == expected(SECOND, texts + TIDES)
    assert parts(SECOND / name).items() < parts(out).items()


def test_chats_are_not_appended_to_version_2_which_read_some_otherwise(tmp_path):
    sources, out = copy_of(SECOND / "chats", tmp_path)
    before = snapshot(out)
    more = write_rows(tmp_path / "more.jsonl", [{"messages": [U("a"), A("b")]}])
    with pytest.raises(DatasetError, match=r"earlier release.*overwrite=True"):
        run(more, out, SECOND, append=True, **CHATS)
    assert snapshot(out) == before and run(sources, out, SECOND, **CHATS)["documents"] == 4
    os.remove(out / "part-00001.parquet")
    with pytest.raises(DatasetError, match="earlier release"):
        run(sources, out, SECOND, **CHATS)


def test_version_2_is_not_appended_to_where_a_bos_is_now_text(tmp_path):
    sources, out = copy_of(SECOND / "with-bos", tmp_path)
    before, more = snapshot(out), write_jsonl(tmp_path / "more.jsonl", ["ebb"])
    with pytest.raises(DatasetError, match=r"earlier release.*overwrite=True"):
        run(more, out, SECOND / "bos-tokenizer", append=True, **TEXT)
    assert snapshot(out) == before
    os.remove(out / "part-00001.parquet")
    assert run(sources, out, SECOND / "bos-tokenizer", **TEXT)["resumed_shards"] == 1
