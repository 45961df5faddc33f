"""Headers, separators, encodings, nested fields, and the flags that settle them."""

import json

import pandas as pd
import pyarrow as pa
import pytest

import raytok
from raytok import DatasetError, InputError, SettingsError
from raytok.datasets.options import JobOptions
from tests.assets import expected
from tests.jobs import (
    parts,
    read_ids,
    read_rejected,
    read_table,
    run,
    write_jsonl,
    write_rows,
)
from tests.small_tokenizers import small


def ids_of(*texts):
    return expected(small("plain"), list(texts))


def save(path, text, encoding="utf-8"):
    path.write_bytes(text.encode(encoding))
    return path


@pytest.mark.parametrize(
    ("name", "content", "columns"),
    [
        (
            "a.csv",
            "id,type,body\n1,html,first\n2,text,second\n3,text,third\n",
            '"id", "type", "body"',
        ),
        ("a.csv", "Export\n\nid,type,body\n\n2,Text,second\n", '"id", "type", "body"'),
        ("a.csv", ",type,body\n0,text,first\n", '"", "type", "body"'),
        ("a.tsv", "id\tbody\n1\tone,text,two\n", '"id", "body"'),
        ("a.csv", "body\nfirst\ntext\nthird\n", '"body"'),
        ("a.csv", 'row id,body\n1,"one\ntext\ntwo"\n', '"row id", "body"'),
    ],
)
def test_a_row_that_holds_the_columns_name_is_not_taken_for_the_header(
    tmp_path, out, name, content, columns
):
    with pytest.raises(DatasetError, match=rf'no column "text" \(it has {columns}\); pass column='):
        run(save(tmp_path / name, content), out)


@pytest.mark.parametrize("shard_bytes", [1, 10**6])
@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.csv", "by,me\nid,text\n1,one\n2,two\n", {"skip_rows": 1}),
        ("a.csv", "Report, 2026\nid,text\n1,one\n2,two\n", {}),
        ("a.csv", "Tide report\ntext\none\ntwo\n", {}),
        ("a.csv", "note\n" * 40 + "id,text\n1,one\n2,two\n", {"skip_rows": 40}),
        ("a.csv", "id:text\n1:one\n2:two\n", {"delimiter": ":"}),
        ("a.csv", "id\ttext\n1\tone\n2\ttwo\n", {"delimiter": "tab"}),
        ("a.csv", "\n1,one\n2,two\n", {"no_header": True, "column": "2"}),
        ("a.csv", "1;one\n2;two\n", {"no_header": True, "column": "2"}),
        ("a.csv", "one\ntwo\n", {"no_header": True}),
        ("a.jsonl", '# a\n# b\n{"text": "one"}\n{"text": "two"}', {"skip_rows": 2}),
        ("a.json", '# a\n[{"text": "one"},\n{"text": "two"}]', {"skip_rows": 1}),
        ("a.txt", "title\none\ntwo", {"skip_rows": 1, "text_unit": "line"}),
    ],
)
def test_flags_say_where_the_rows_are(tmp_path, out, name, content, options, shard_bytes):
    run(save(tmp_path / name, content), out, shard_bytes=shard_bytes, **options)
    assert read_ids(out) == ids_of("one", "two")


@pytest.mark.parametrize("shard_bytes", [1, 10**6])
def test_skipped_lines_count_in_a_bad_rows_number(tmp_path, out, shard_bytes):
    path = save(tmp_path / "a.csv", "x\ny\nid,text\n1,one\n2\n")
    with pytest.raises(DatasetError, match="line 5: 1 cells"):
        run(path, out, skip_rows=2, shard_bytes=shard_bytes)
    run(path, out, skip_rows=2, shard_bytes=shard_bytes, skip_bad_rows=True)
    assert read_rejected(out)[0]["line"] == 5


@pytest.mark.parametrize(
    "texts", [['"Hi" she said', "b"], ['"open', "b", 'a 12"'], ['"never closed', "b"]]
)
def test_a_tsv_with_bare_quotes_is_refused_with_the_flag_that_reads_it(tmp_path, out, texts):
    path = save(tmp_path / "a.tsv", "id\ttext\n" + "".join(f"7\t{text}\n" for text in texts))
    with pytest.raises(DatasetError, match=r"line 2: .*quoting='none'"):
        run(path, out)
    run(path, out, quoting="none")
    assert read_ids(out) == ids_of(*texts)


def test_a_quoted_cell_whose_lines_look_like_rows_can_be_read_as_one(tmp_path, out):
    run(save(tmp_path / "a.tsv", 'id\ttext\n1\t"a\nb\tc"\n'), out, quoting="minimal")
    assert read_ids(out) == ids_of("a\nb\tc")


@pytest.mark.parametrize(("encoding", "text"), [("cp1252", "café €"), ("shift_jis", "潮の表")])
def test_another_encoding_is_refused_with_the_flag_that_reads_it(tmp_path, out, encoding, text):
    path = save(tmp_path / "a.csv", f"id,text\n1,{text}\n2,{text}\n", encoding)
    with pytest.raises(DatasetError, match="encoding="):
        run(path, out)
    run(path, out, encoding=encoding, shard_bytes=1)
    assert read_ids(out) == ids_of(text, text)


def test_a_long_integer_is_kept_exactly(tmp_path, out):
    numbers = [123456789012345678901234567890, -(2**63) - 1, 7]
    path = write_rows(tmp_path / "a.jsonl", [{"id": number, "text": "a"} for number in numbers])
    run(path, out, keep="id", shard_bytes=1)
    assert read_table(out)["id"].to_pylist() == list(map(str, numbers))


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.arrow"])
def test_a_dotted_path_names_a_nested_field(tmp_path, out, name):
    rows = [{"meta": {"text": "one", "at": {"id": 1}}, "a.b": 5}, {"meta": None, "a.b": 6}]
    run(write_rows(tmp_path / name, rows), out, column="Meta.text", keep="meta.at.id,a.b")
    wanted = {"meta.at.id": [1, None], "a.b": [5, 6], "input_ids": [*ids_of("one"), None]}
    assert read_table(out).to_pydict() == wanted
    with pytest.raises(DatasetError, match=r'no \w+ "meta.body"'):
        run(tmp_path / name, tmp_path / "other", column="meta.body")


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.csv"])
def test_a_text_template_joins_columns(tmp_path, out, name):
    rows = [
        {"Title": "{{ Tides }}", "body": "<high>\\n", "n": 1},
        {"Title": None, "body": "low", "n": 2},
    ]
    path = write_rows(tmp_path / name, rows)
    run(path, out, text_template=r"{{ n }}. {{ title }}\n{{ body }}")
    assert read_ids(out) == ids_of("1. {{ Tides }}\n<high>\\n", "2. \nlow")
    with pytest.raises(DatasetError, match="titel"):
        run(path, tmp_path / "other", text_template="{{ titel }} {{ body }}")


@pytest.mark.parametrize("skip_bad_rows", [False, True])
def test_overwrite_with_a_mistyped_column_deletes_nothing(tmp_path, out, skip_bad_rows):
    run(path := write_jsonl(tmp_path / "a.jsonl", ["one"]), out)
    before = parts(out), (out / "_manifest.json").read_text()
    with pytest.raises(DatasetError, match='no field "txet"'):
        run(path, out, overwrite=True, column="txet", skip_bad_rows=skip_bad_rows)
    assert (parts(out), (out / "_manifest.json").read_text()) == before


def test_a_job_whose_every_row_is_bad_fails_and_can_be_put_right(tmp_path, out):
    path = write_jsonl(tmp_path / "a.jsonl", ["one", "two"])
    for _ in range(2):
        with pytest.raises(DatasetError, match="every row is bad"):
            run(path, out, column="body", skip_bad_rows=True)
    assert len(read_rejected(out)) == 2
    run(path, out, skip_bad_rows=True)
    assert read_ids(out) == ids_of("one", "two") and not (out / "_rejected.jsonl").exists()


def test_truncated_documents_are_counted(tmp_path, out):
    texts = ["a", "the tide comes in twice a day", "the tide"]
    limit = len(ids_of(texts[2])[0])
    assert run(write_jsonl(tmp_path / "a.jsonl", texts), out, max_length=limit)["truncated"] == 1
    assert json.loads((out / "_manifest.json").read_text())["shards"][0]["truncated"] == 1


@pytest.mark.parametrize("frame", [pd.DataFrame, pa.table])
def test_a_whole_frame_is_refused_as_a_batch(frame):
    with pytest.raises(InputError, match="pick a column"):
        raytok.Tokenizer.load(small("plain")).encode_batch(frame({"text": ["a"]}))


@pytest.mark.parametrize(
    ("given", "size"), [("1GB", 10**9), ("1.5 MiB", 3 << 19), ("64k", 64_000), ("12", 12), (12, 12)]
)
def test_sizes_may_have_a_unit(given, size):
    assert JobOptions(shard_bytes=given).shard_bytes == size
    assert raytok.Settings(local_bytes=given).local_bytes == size


@pytest.mark.parametrize(
    "options",
    [
        {"shard_bytes": "large"},
        {"encoding": "klingon"},
        {"encoding": "zip"},
        {"delimiter": "::"},
        {"skip_rows": -1},
        {"labels": "user"},
        {"labels": "last", "format": "nanotron"},
        {"labels": "last", "rejected_column": "b"},
        {"labels": "last", "keep": "labels"},
        {"text_template": "{{ a"},
        {"text_template": "no column"},
        {"chat_template": "nowhere.jinja"},
    ],
    ids=str,
)
def test_an_unusable_option_is_refused_before_anything_is_written(tmp_path, out, options):
    with pytest.raises(SettingsError):
        run(write_jsonl(tmp_path / "a.jsonl", ["a"]), out, **options)
    assert not out.exists()


@pytest.mark.parametrize("shard_bytes", [1, 10**6])
def test_only_the_one_space_after_a_separator_is_padding(tmp_path, out, shard_bytes):
    content = 'id, text\n1,     return 1\n  2, "a,  b\n  c"\n3,bare\n4,  \n'
    run(save(tmp_path / "a.csv", content), out, keep="id", shard_bytes=shard_bytes)
    assert read_ids(out) == ids_of("    return 1", "a,  b\n  c", "bare", " ")
    assert read_table(out)["id"].to_pylist() == ["1", "  2", "3", "4"]
