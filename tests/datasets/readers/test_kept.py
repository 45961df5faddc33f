"""Kept columns come out as they went in, wherever they were stored."""

import json

import duckdb
import pyarrow.parquet as pq
import pytest

from raytok import DatasetError
from tests.assets import expected
from tests.file_bytes import save
from tests.jobs import read_ids, read_table, run, write_rows
from tests.small_tokenizers import small


@pytest.mark.parametrize("shard_bytes", [1, 10**6])
@pytest.mark.parametrize(
    "values",
    [[{"s": 0.5}, {"s": True}], [[0.5], [False]], [{"a": [{"s": 0.5}, None, {"s": True}]}, {}]],
    ids=str,
)
def test_a_flag_among_numbers_is_kept_as_text_at_any_depth(tmp_path, out, values, shard_bytes):
    path = write_rows(tmp_path / "a.jsonl", [{"text": "a", "m": value} for value in values])
    run(path, out, keep="m", shard_bytes=shard_bytes)
    assert read_table(out)["m"].to_pylist() == list(map(json.dumps, values))


def test_nested_values_that_share_a_type_keep_it(tmp_path, out):
    values = [{"s": 0.5, "ok": [True]}, None, {"s": 2, "ok": None}]
    run(write_rows(tmp_path / "a.jsonl", [{"text": "a", "m": m} for m in values]), out, keep="m")
    assert read_table(out)["m"].to_pylist() == values


@pytest.mark.parametrize("format", ["parquet", "arrow"])
def test_duckdbs_json_columns_are_kept(tmp_path, out, format):
    value = """'{"s":1}'::JSON"""
    columns = f"'a' AS text, {value} AS m, [{value}] AS list, {{'in': {value}}} AS struct"
    duckdb.sql(f"SELECT {columns}").write_parquet(str(tmp_path / "a.parquet"))
    run(tmp_path / "a.parquet", out, keep="m,list,struct", format=format)
    table, text = read_table(out).drop_columns("input_ids"), '{"s":1}'
    assert table.to_pylist() == [{"m": text, "list": [text], "struct": {"in": text}}]
    assert table["m"].type == pq.read_schema(tmp_path / "a.parquet").field("m").type


@pytest.mark.parametrize("extension", ["parquet", "arrow", "jsonl", "csv"])
def test_a_hive_partitions_columns_are_kept_as_text(tmp_path, out, extension):
    for number, folder in enumerate(["__HIVE_DEFAULT_PARTITION__", "en", "pt%2FBR"]):
        path = save(tmp_path / "in" / "day=07" / f"lang={folder}" / f"a.{extension}", "")
        write_rows(path, [{"text": "one", "id": str(number)}])
    run(tmp_path / "in", out, keep="Lang,id,day")
    assert read_ids(out) == expected(small("plain"), ["one"] * 3)
    wanted = {"Lang": [None, "en", "pt/BR"], "id": ["0", "1", "2"], "day": ["07"] * 3}
    assert read_table(out).drop_columns("input_ids").to_pydict() == wanted
    with pytest.raises(DatasetError, match='"year"'):
        run(tmp_path / "in", tmp_path / "other", keep="year")


@pytest.mark.parametrize("extension", ["parquet", "jsonl", "csv"])
def test_a_rows_own_value_comes_before_its_folders(tmp_path, out, extension):
    path = save(tmp_path / "id=run" / f"a.{extension}", "")
    run(write_rows(path, [{"text": "one", "id": "own"}]), out, keep="id")
    assert read_table(out)["id"].to_pylist() == ["own"]
