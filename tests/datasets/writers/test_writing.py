import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xxhash

import raytok
from raytok import DatasetError, SettingsError
from raytok.datasets.jobs.merge import merge
from tests.assets import expected, field_report, folder, oracle
from tests.hard_text import prose
from tests.jobs import read_ids, read_megatron, read_table, run, snapshot, write_jsonl
from tests.small_tokenizers import small

TEXTS = [prose(40 * n, seed=n) for n in range(12)]


@pytest.fixture
def source(tmp_path):
    return write_jsonl(tmp_path / "in.jsonl", TEXTS)


@pytest.mark.parametrize("format", ["parquet", "arrow"])
def test_kept_columns_have_one_type_in_every_part(tmp_path, out, format):
    rows = [
        {"text": "a", "n": 1, "mixed": 1, "meta": {"x": 1}, "flag": True},
        {"text": "b", "n": 2.5, "mixed": "two", "meta": {"y": "z"}, "flag": 2},
        {"text": "c", "mixed": {"k": [3]}, "meta": None, "late": "é"},
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    keep = ["text", "n", "mixed", "meta", "flag", "late"]
    run(tmp_path / "in.jsonl", out, format=format, keep=keep, shard_bytes=1)
    assert read_table(out).to_pydict() == {
        "text": ["a", "b", "c"],
        "n": [1, 2.5, None],
        "mixed": ["1", "two", '{"k": [3]}'],
        "meta": [{"x": 1, "y": None}, {"x": None, "y": "z"}, None],
        "flag": ["true", "2", None],
        "late": [None, None, "é"],
        "input_ids": expected(small("plain"), ["a", "b", "c"]),
    }


def test_kept_columns_of_parquet_and_csv_are_unchanged(tmp_path, out):
    table = pa.table(
        {"text": ["a"], "at": pa.array([5], pa.timestamp("ms")), "id": pa.array([7], pa.uint8())}
    )
    pq.write_table(table, tmp_path / "in.parquet")
    run(tmp_path / "in.parquet", out, keep=table.column_names)
    assert read_table(out).select(["at", "id"]) == table.select(["at", "id"])
    assert read_table(out)["text"].to_pylist() == ["a"]

    (tmp_path / "in.csv").write_text("id,text\n007,a\nNA,b\n")
    run(tmp_path / "in.csv", out, keep="id", overwrite=True)
    assert read_table(out)["id"].to_pylist() == ["007", "NA"]


def test_the_manifest_describes_every_part(source, out):
    summary = run(source, out, shard_bytes=900)
    manifest = json.loads((out / "_manifest.json").read_text())
    assert (manifest["format_version"], manifest["complete"]) == (3, True)
    files = [file for shard in manifest["shards"] for file in shard["files"]]
    assert sorted(path.name for path in out.iterdir()) == [
        "_manifest.json",
        *(f["name"] for f in files),
    ]
    for file in files:
        assert xxhash.xxh3_128_hexdigest((out / file["name"]).read_bytes()) == file["xxh3_128"]
    tokens = sum(map(len, expected(small("plain"), TEXTS)))
    assert sum(shard["tokens"] for shard in manifest["shards"]) == summary["tokens"] == tokens
    assert pq.read_table(out).num_rows == len(TEXTS)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        *(("a.jsonl", ""), ("a.jsonl", "\n \n"), ("a.json", "[]")),
        *(("a.csv", "id,text\n"), ("a.txt", "")),
    ],
)
def test_an_input_with_no_rows_is_refused_and_costs_no_folder(tmp_path, out, name, content):
    (empty := tmp_path / name).write_text(content)
    with pytest.raises(DatasetError, match="has no rows"):
        raytok.count(empty, tokenizer=small("plain"))
    with pytest.raises(DatasetError, match="has no rows"):
        run(empty, out)
    run(good := write_jsonl(tmp_path / "good.jsonl", ["one"]), out)
    before = snapshot(out)
    for flag in "overwrite", "append":
        with pytest.raises(DatasetError, match="has no rows"):
            run(empty, out, **{flag: True})
    assert snapshot(out) == before
    run([empty, good], out, overwrite=True, text_unit="line")
    assert read_ids(out) == expected(small("plain"), ["one"])


def with_eod(rows, texts=TEXTS):
    """An empty text gets none."""
    eod = oracle(small("plain")).token_to_id("</s>")
    return [ids + [eod] * bool(text) for ids, text in zip(rows, texts, strict=True)]


def test_the_end_of_document_token_is_independent_of_bos_and_survives_truncation(source, out):
    for special in (True, False):
        run(source, out, overwrite=True, append_eod="</s>", add_special_tokens=special)
        assert read_ids(out) == with_eod(expected(small("plain"), TEXTS, special))
    run(source, out, overwrite=True, append_eod="</s>", add_special_tokens=False, max_length=3)
    assert read_ids(out) == with_eod(ids[:2] for ids in expected(small("plain"), TEXTS, False))


def test_a_literal_end_of_document_token_is_text(tmp_path, out):
    report = field_report("literal_eod_in_document")
    source = write_jsonl(tmp_path / "in.jsonl", [report["input"]["text"], "clean"])
    for split in False, True:
        options = {"append_eod": "<|endoftext|>", "split_special_tokens": split}
        run(source, out, folder("gpt2"), overwrite=True, **options)
        assert read_ids(out)[0] == [*report["expected"], 50256]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"append_eod": "<eod>"}, "not a token .* begin <s> </s>"),
        ({"format": "npy"}, "format is 'npy'"),
        ({"format": "megatron", "keep": ["id"]}, "only ids"),
        ({"shard_bytes": 0}, "shard_bytes"),
    ],
)
def test_a_bad_option_is_refused_before_anything_is_written(source, out, options, message):
    with pytest.raises(SettingsError, match=message):
        run(source, out, **options)
    assert not out.exists()


@pytest.fixture
def merged(tmp_path, out):
    source = write_jsonl(tmp_path / "in.jsonl", [*TEXTS, None, "last"])
    assert run(source, out, format="megatron", shard_bytes=900, append_eod="</s>")["nulls"] == 1
    wanted = expected(small("plain"), [*TEXTS, "last"])
    assert merge(out, tmp_path / "all.v1")[0] == len(wanted)
    return tmp_path / "all.v1", with_eod(wanted, [*TEXTS, "last"])


def test_megatron_parts_and_their_merge_hold_every_document_but_the_nulls(merged, out):
    prefix, wanted = merged
    shards = [read_megatron(part.with_suffix("")) for part in sorted(out.glob("*.idx"))]
    assert len(shards) > 1 and [ids for _, rows in shards for ids in rows] == wanted
    assert read_megatron(prefix) == (8, wanted)


def test_megatron_core_reads_the_files(merged):
    """It needs PyTorch, which is too heavy for the usual environment."""
    module = pytest.importorskip("megatron.core.datasets.indexed_dataset")
    prefix, wanted = merged
    dataset = module.IndexedDataset(str(prefix))
    assert [dataset[row].tolist() for row in range(len(dataset))] == wanted
    assert dataset.document_indices.tolist() == [*range(len(wanted) + 1)]


@pytest.mark.slow
def test_a_large_vocabulary_is_stored_as_int32(tmp_path, out):
    report = field_report("uint16_overflow")
    source = write_jsonl(tmp_path / "in.jsonl", [report["input"]["text"]])
    run(source, out, folder(report["tokenizer"]), format="megatron", add_special_tokens=False)
    assert read_megatron(out / "part-00000") == (4, [report["expected"]])


def test_merge_refuses_to_lose_or_to_pass_on_damage(merged, out, source, tmp_path):
    with pytest.raises(DatasetError, match="exists; pass overwrite=True"):
        merge(out, merged[0])
    with pytest.raises(DatasetError, match="is one of the shards"):
        merge(out, out / "part-00000", overwrite=True)
    part = out / "part-00001.bin"
    part.write_bytes(part.read_bytes()[::-1])
    with pytest.raises(DatasetError, match=r"part-00001\.bin is missing or damaged"):
        merge(out, tmp_path / "again")
    run(source, out, overwrite=True)
    with pytest.raises(DatasetError, match="holds parquet files"):
        merge(out, tmp_path / "again")


@pytest.mark.parametrize(("name", "size"), [("gpt2", 2), ("llama3", 4)])
def test_nanotron_files_hold_the_ids_and_where_documents_end(tmp_path, out, name, size):
    run(write_jsonl(tmp_path / "in.jsonl", [*TEXTS, None]), out, folder(name), format="nanotron")
    ids, ends = (
        np.fromfile(out / "part-00000.ds", f"<u{size}"),
        np.fromfile(out / "part-00000.ds.index", "<u8"),
    )
    assert [row.tolist() for row in np.split(ids, ends.astype(int))] == [
        *expected(folder(name), TEXTS),
        [],
    ]
    described, count, _ = (out / "part-00000.ds.metadata").read_text().splitlines()
    assert (described, int(count)) == (f"{folder(name)}|{size}", len(ids))
