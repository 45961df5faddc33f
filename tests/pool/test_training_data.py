"""Chats, labels, frames, packing and counting, through a pool."""

import datasets
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pytest

import raytok
from raytok import InputError
from tests.assets import expected, folder
from tests.jobs import pack, parts, run, write_rows

CHATS = [
    [{"role": "user", "content": f"Tide {n}?"}, {"role": "assistant", "content": "Noon"}]
    for n in range(30)
]
ROWS = [{"n": n, "messages": chat} for n, chat in enumerate([*CHATS, None])]
TEMPLATE = "{% for m in messages %}<{{ m.role }}>\n{{ m.content }}<|endoftext|>{% endfor %}"
OPTIONS = {"labels": "assistant", "chat_template": TEMPLATE}


@pytest.fixture(scope="module")
def pool(cluster):
    with raytok.Pool(folder("gpt2"), 0, 2) as pool:
        yield pool


def wanted():
    asked = [f"<user>\n{chat[0]['content']}<|endoftext|><assistant>\n" for chat in CHATS]
    *prompts, answer = expected(folder("gpt2"), [*asked, "Noon<|endoftext|>"])
    return {
        "input_ids": [*(ids + answer for ids in prompts), None],
        "labels": [*([-100] * len(ids) + answer for ids in prompts), None],
    }


@pytest.mark.parametrize(
    ("make", "columns_of"),
    [
        (pa.Table.from_pylist, pa.Table.to_pydict),
        (datasets.Dataset.from_list, datasets.Dataset.to_dict),
        (
            lambda rows: datasets.DatasetDict(a=datasets.Dataset.from_list(rows)),
            lambda d: d["a"].to_dict(),
        ),
        (pl.DataFrame, lambda frame: frame.to_dict(as_series=False)),
        (
            lambda rows: pd.DataFrame(rows, index=range(31, 0, -1)),
            lambda frame: pa.table(frame).to_pydict(),
        ),
        (
            lambda rows: pa.Table.from_pylist(rows).to_pandas(),
            lambda frame: pa.table(frame).to_pydict(),
        ),
    ],
)
def test_chats_get_ids_and_labels_in_whatever_holds_them(pool, make, columns_of, monkeypatch):
    monkeypatch.setattr("raytok.datasets.frames.tables.RECORD_CHUNK_BYTES", 500)
    result = pool.encode_dataset(data := make(ROWS), "messages", **OPTIONS)
    assert type(result) is type(data)
    assert columns_of(result).items() >= (wanted() | {"n": list(range(31))}).items()


def test_workers_label_a_dataset_of_files(pool, tmp_path):
    files = pyarrow.dataset.dataset(write_rows(tmp_path / "a.parquet", ROWS))
    assert (
        pool.encode_dataset(files, "messages", **OPTIONS).read_all().to_pydict().items()
        >= wanted().items()
    )


def test_a_frame_of_text_may_hold_anything_else(pool):
    frame = pool.encode_dataset(pd.DataFrame({"text": ["High", None], 7: [object(), 1]}))
    assert frame["input_ids"][0].tolist() == expected(folder("gpt2"), ["High"])[0]
    assert frame["input_ids"][1] is None and list(frame) == ["text", 7, "input_ids"]
    assert pool.encode_dataset(pl.DataFrame({"text": ["High"]}))["input_ids"].to_list() == [[11922]]


def test_a_bad_chat_is_named_by_its_row(pool):
    table = pa.table({"text": [CHATS[0], []]})
    with pytest.raises(InputError, match=r"rows from 0 on, item 1: messages is \[\]"):
        pool.encode_dataset(table, **OPTIONS)


def test_a_pool_encodes_counts_packs_and_inspects(pool, tmp_path):
    source, options = write_rows(tmp_path / "a.jsonl", ROWS), {"column": "messages", **OPTIONS}
    tokens = sum(map(len, wanted()["input_ids"][:-1]))
    assert pool.count(source, shard_bytes=500, **options)["tokens"] == tokens
    pool.encode_files(source, tmp_path / "ids", keep="n,messages", shard_bytes="1KB", **options)
    assert (
        pool.pack(tmp_path / "ids", tmp_path / "rows", 64, strategy="best-fit", shuffle=1)["tokens"]
        == tokens
    )
    run(source, tmp_path / "alone", folder("gpt2"), **options)
    pack(tmp_path / "alone", tmp_path / "same", length=64, strategy="best-fit", shuffle=1)
    assert parts(tmp_path / "rows") == parts(tmp_path / "same")
    [example] = pool.inspect(tmp_path / "ids", rows=1)["examples"]
    assert example["input_ids"]["stretches"][-1] == {"text": "Noon<|endoftext|>", "learned": True}
