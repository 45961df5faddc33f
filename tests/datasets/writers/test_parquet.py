"""Every reader takes our pages of ids for what PyArrow's would be."""

import datetime
import random

import duckdb
import numpy as np
import polars
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raytok.data.rows import Rows
from raytok.datasets.writers import parquet, thrift

KEPT = {
    "id": pa.array([-5, None, 2**40]),
    "small": pa.array([1, 2, 3], pa.int8()),
    "when": pa.array([datetime.datetime(2020, 1, 1)] * 3),
    "meta": pa.array([{"url": "a", "tags": [1.5]}, None, {"url": "é", "tags": []}]),
}


def write(path, batches, names):
    kinds = [(name, KEPT[name].type) for name in names]
    schema = pa.schema(kinds + [(name, pa.large_list(pa.int32())) for name in ("ids", "labels")])
    writer, written = parquet.ParquetWriter([path], schema, None), []
    for rows in batches:
        nulls = np.array([row is None for row in rows], bool)
        ids = Rows.from_lists([row or [] for row in rows])
        kept = [KEPT[name].take(pa.array(np.arange(len(rows)) % 3)) for name in names]
        writer.write(columns := [ids, Rows(-ids.ids, ids.offsets)], nulls, kept)
        written.append(pa.record_batch(kept + [c.to_arrow(nulls) for c in columns], schema=schema))
    writer.close()
    return pa.Table.from_batches(written, schema)


@pytest.mark.parametrize("names", [[], [*KEPT]])
@pytest.mark.parametrize("page_ids", [1, 50, parquet.PAGE_IDS])
def test_three_readers_get_the_rows_back(tmp_path, monkeypatch, names, page_ids):
    monkeypatch.setattr(parquet, "PAGE_IDS", page_ids)
    generator, path = random.Random(0), tmp_path / "a.parquet"
    lengths = [None, 0, 1, 2, 49, 50, 51, 65, 100]
    batches = [
        [n and generator.sample(range(2**21), n) for n in generator.choices(lengths, k=count)]
        for count in (0, 1, 1, 1, 9, *[2] * 15)
    ]
    batches = [[[] if row == 0 else row for row in rows] for rows in batches]
    batches += [[None] * 70, [[]] * 70, [[1], list(range(2 * page_ids + 1)), None, [7] * page_ids]]
    wanted = write(path, batches, names)
    assert pq.read_table(path).equals(wanted)
    assert pa.Table.from_batches(pq.ParquetFile(path).iter_batches(3)).equals(wanted)
    for table in (
        duckdb.sql(f"from '{path}'").to_arrow_table(),
        polars.read_parquet(path).to_arrow(),
    ):
        assert table.cast(wanted.schema).equals(wanted)
    last = polars.scan_parquet(path).slice(len(wanted) - 2).collect()
    assert last["ids"].to_list() == batches[-1][2:]


def test_a_file_may_have_no_rows(tmp_path):
    wanted = write(tmp_path / "a.parquet", [], ["id"])
    assert pq.read_table(tmp_path / "a.parquet").equals(wanted)


def test_a_footer_of_pyarrows_is_written_back_as_it_was():
    pq.write_table(pa.table(KEPT), sink := pa.BufferOutputStream())
    content = sink.getvalue().to_pybytes()
    footer = content[-8 - int.from_bytes(content[-8:-4], "little") : -8]
    assert thrift.encode(thrift.decode(iter(footer))) == footer
