"""The jobs as functions do what the commands do, and import no Ray."""

import json

import datasets
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pytest

import raytok
from raytok.datasets.frames import tables
from tests.assets import expected, folder, in_own_process
from tests.cli.test_commands import invoke
from tests.hard_text import prose
from tests.jobs import A, U, parts, read_table, write_jsonl, write_rows
from tests.small_tokenizers import small

TEXTS = [prose(200, seed) for seed in range(40)]


def test_each_function_gives_what_its_command_gives(tmp_path):
    source, tokenizer = write_jsonl(tmp_path / "a.jsonl", TEXTS), folder("smollm2")
    flags = "-t", tokenizer, "--add-bos", "--shard-bytes", 2000
    keywords = {"tokenizer": tokenizer, "add_bos": True, "shard_bytes": 2000}
    invoke("encode", source, "-o", tmp_path / "a", *flags)
    counts = raytok.encode_files(source, tmp_path / "b", **keywords)
    wanted = [[1, *ids] for ids in expected(tokenizer, TEXTS)]
    assert read_table(tmp_path / "b")["input_ids"].to_pylist() == wanted
    assert parts(tmp_path / "a") == parts(tmp_path / "b")

    printed = json.loads(invoke("count", source, "--json", *flags[:3]).stdout)
    assert raytok.count(source, **keywords) == printed and printed["tokens"] == counts["tokens"]

    invoke("pack", tmp_path / "a", "-o", tmp_path / "c", "--length", 64, "--shuffle", 1)
    assert raytok.pack(tmp_path / "b", tmp_path / "d", length=64, shuffle=1)["rows"] > 9
    assert parts(tmp_path / "c") == parts(tmp_path / "d")

    [example] = raytok.inspect(tmp_path / "b", rows=1)["examples"]
    assert example["input_ids"]["stretches"][0]["text"] == "<|im_start|>" + TEXTS[0]


def test_none_of_them_imports_ray(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", TEXTS)
    printed, _ = in_own_process(
        "import sys, pyarrow as pa",
        f"source, out, tokenizer = {str(source)!r}, {str(tmp_path)!r}, {str(small('plain'))!r}",
        "raytok.encode_files(source, out + '/ids', tokenizer=tokenizer)",
        "raytok.encode_dataset(pa.table({'text': ['a']}), tokenizer=tokenizer)",
        "raytok.count(source, tokenizer=tokenizer)",
        "raytok.pack(out + '/ids', out + '/rows', length=9)",
        "print(raytok.inspect(out + '/rows')['documents'], 'ray' in sys.modules)",
    )
    assert printed == "40 False"


def test_data_in_memory_comes_back_as_what_it_was(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "CHUNK_BYTES", 500)
    table = pa.table({"text": [*TEXTS, None]})
    wanted = [*expected(small("plain"), TEXTS), None]
    files = pyarrow.dataset.dataset(write_rows(tmp_path / "a.parquet", table))
    for data, kind, as_table in [
        (table, pa.Table, pa.table),
        (table.to_reader(7), pa.RecordBatchReader, pa.table),
        (files, pa.RecordBatchReader, pa.table),
        (table.to_pandas(), pd.DataFrame, pa.table),
        (pl.from_arrow(table), pl.DataFrame, pl.DataFrame.to_arrow),
        (datasets.Dataset(table), datasets.Dataset, lambda data: data.data),
    ]:
        encoded = raytok.encode_dataset(data, tokenizer=small("plain"))
        assert isinstance(encoded, kind) and as_table(encoded)["input_ids"].to_pylist() == wanted


def test_chats_in_memory_get_the_labels_of_a_file_job(tmp_path, out):
    rows = [{"messages": [U(text), A("Low water.")]} for text in TEXTS[:3]]
    options = {"tokenizer": folder("smollm2"), "column": "messages", "labels": "assistant"}
    raytok.encode_files(write_rows(tmp_path / "a.jsonl", rows), out, **options)
    encoded = raytok.encode_dataset(pa.Table.from_pylist(rows), **options)
    assert encoded.drop_columns("messages").to_pylist() == read_table(out).to_pylist()


@pytest.mark.slow
def test_ray_data_needs_no_pool(cluster):
    import ray.data

    data = ray.data.from_arrow(pa.table({"text": TEXTS}))
    rows = raytok.encode_dataset(data, tokenizer=small("plain")).take_all()
    assert [list(row["input_ids"]) for row in rows] == expected(small("plain"), TEXTS)


def test_a_mistake_names_the_keyword_even_after_a_command_has_run(tmp_path, out):
    source = write_jsonl(tmp_path / "a.jsonl", TEXTS)
    invoke("count", source, "-t", small("plain"))
    with pytest.raises(raytok.DatasetError, match=r'no field "body".*; pass column=\.\.\.$'):
        raytok.encode_files(source, out, tokenizer=small("plain"), column="body")
    with pytest.raises(raytok.SettingsError, match="no option 'colunm'"):
        raytok.count(source, tokenizer=small("plain"), colunm="body")
    with pytest.raises(raytok.SettingsError, match="'cpu_workers'; pass it to Pool"):
        raytok.encode_dataset(pa.table({"text": ["a"]}), tokenizer=small("plain"), cpu_workers=1)
