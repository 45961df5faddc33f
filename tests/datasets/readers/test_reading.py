"""Files as people really save them give the ids of clean ones, or a message that names why not."""

import bz2
import csv
import gzip
import io
import json
import lzma

import datasets
import pyarrow as pa
import pytest

from raytok import DatasetError
from raytok.datasets.readers import lines
from tests import file_bytes
from tests.assets import expected, field_report, folder
from tests.file_bytes import ipc, parquet, save
from tests.hard_text import prose
from tests.jobs import read_ids, read_rejected, read_table, run, write_jsonl
from tests.small_tokenizers import small

TEXTS = [
    "007",
    "NA",
    " padded ",
    'a, "b";\tc|d',
    "two\r\nlines\n",
    "é 潮 🌊\u2028",
    "",
    prose(300),
] * 5
ROWS = [{"id": index, "text": text} for index, text in enumerate(TEXTS)]
TABLE = pa.Table.from_pylist(ROWS)


def jsonl(rows=ROWS, **options):
    return file_bytes.jsonl(rows, **options)


def delimited(separator=",", header=("id", "text"), **options):
    file = io.StringIO()
    csv.writer(file, delimiter=separator, **options).writerows([header, *enumerate(TEXTS)])
    return file.getvalue()


def with_text(column):
    return TABLE.set_column(1, "text", column)


FORMS = {
    "clean.jsonl": jsonl(),
    "raw.ndjson": jsonl(ensure_ascii=False),
    "bom.jsonl": jsonl().encode("utf-8-sig"),
    "joined with boms.jsonl": jsonl(ROWS[:9]).encode("utf-8-sig")
    + jsonl(ROWS[9:]).encode("utf-8-sig"),
    "utf16.jsonl": jsonl(ensure_ascii=False).encode("utf-16"),
    "utf16 unmarked.jsonl": jsonl().encode("utf-16-be"),
    "crlf.jsonl": jsonl(end="\r\n"),
    "cr.jsonl": jsonl(end="\r"),
    "blank lines.jsonl": "\n" + jsonl(end="\n \n\n"),
    "no last newline.jsonl": jsonl().rstrip(),
    "UPPER.JSONL": jsonl({"TEXT": text} for text in TEXTS),
    "array.json": json.dumps(ROWS),
    "indented array.jsonl": json.dumps(ROWS, indent=2),
    "varying.jsonl": jsonl(
        r | {"id": [1, "a", None, {}, float("nan"), 2**70][r["id"] % 6]} for r in ROWS
    ),
    "packed.jsonl.gz": gzip.compress(jsonl(ROWS[:9]).encode())
    + gzip.compress(jsonl(ROWS[9:]).encode()),
    "packed.jsonl.zst": pa.compress(jsonl().encode(), "zstd", asbytes=True),
    "packed.jsonl.bz2": bz2.compress(jsonl().encode()),
    "packed.jsonl.xz": lzma.compress(jsonl().encode()),
    "skippable frame.jsonl.zst": b"\x50\x2a\x4d\x18\0\0\0\0"
    + pa.compress(jsonl().encode(), "zstd", asbytes=True),
    "utf16.jsonl.gz": gzip.compress(jsonl(ensure_ascii=False).encode("utf-16")),
    "utf32.jsonl": jsonl(ensure_ascii=False).encode("utf-32"),
    "not really packed.jsonl.gz": jsonl(),
    "clean.csv": delimited(),
    "bom.csv": delimited(header=("id", "text")).encode("utf-8-sig"),
    "excel.tsv": delimited("\t").encode("utf-16"),
    "semicolons.csv": "sep=;\r\n" + delimited(";"),
    "tabs.csv": delimited("\t", lineterminator="\n"),
    "pipes.csv": delimited("|", quoting=csv.QUOTE_ALL),
    "title.csv": "Export of text, December,\n\n" + delimited(),
    "empty rows.csv": delimited(lineterminator="\r\n,\r\n\r\n"),
    "trailing separator.csv": delimited(lineterminator=",\r\n"),
    "HEADER.CSV": delimited(header=("ID", "Text ")),
    "packed.csv.gz": gzip.compress(delimited().encode()),
    "clean.parquet": parquet(TABLE),
    "groups.parquet": parquet(TABLE, row_group_size=3),
    "header.PARQUET": parquet(TABLE.rename_columns(["id", "Text"])),
    "dictionary.parquet": parquet(with_text(TABLE["text"].dictionary_encode())),
    "binary.parquet": parquet(with_text(TABLE["text"].cast(pa.binary()))),
    "view.parquet": parquet(with_text(TABLE["text"].cast(pa.string_view()))),
    "file.arrow": ipc(TABLE, pa.ipc.new_file),
    "packed.feather": ipc(TABLE, pa.ipc.new_file, compression="zstd"),
    "stream.arrow": ipc(TABLE, pa.ipc.new_stream),
}


@pytest.mark.parametrize("shard_bytes", [1, 150, 10**6])
@pytest.mark.parametrize("name", FORMS)
@pytest.mark.slow
def test_a_messy_file_gives_the_ids_of_a_clean_one(tmp_path, monkeypatch, name, shard_bytes):
    monkeypatch.setattr(lines, "_HEAD_BYTES", 100)
    summary = run(save(tmp_path / name, FORMS[name]), tmp_path / "out", shard_bytes=shard_bytes)
    assert read_ids(tmp_path / "out") == expected(small("plain"), TEXTS)
    assert summary["documents"] == len(TEXTS)
    assert (summary["shards"] > 1) == (shard_bytes < 1000 and "array" not in name)


def test_a_text_file_is_one_untouched_document_or_one_for_each_line(tmp_path):
    text = " one \r\n\r\ntwo\t\n \né"
    for name, encoding in ("a.txt", "utf-8"), ("b.txt", "utf-8-sig"), ("c.TXT", "utf-16"):
        save(tmp_path / "in" / name, text.encode(encoding))
    run(tmp_path / "in", tmp_path / "files")
    run(tmp_path / "in", tmp_path / "lines", text_unit="line", shard_bytes=4)
    assert read_ids(tmp_path / "files") == expected(small("plain"), [text] * 3)
    assert read_ids(tmp_path / "lines") == expected(
        small("plain"), [" one ", "two\t", " ", "é"] * 3
    )


def test_a_folder_that_hugging_face_datasets_saved_is_read(tmp_path):
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path / "in", num_shards=3)
    run(tmp_path / "in", tmp_path / "out")
    assert read_ids(tmp_path / "out") == expected(small("plain"), TEXTS)


def test_inputs_keep_their_order_and_a_folder_or_a_glob_goes_by_name(tmp_path):
    for name in ("b/2", "b/1", "b/deep/3", "b/.hidden", "b/_temporary/x", "a[1]", "c1", "c0"):
        write_jsonl(save(tmp_path / f"{name}.jsonl", ""), [name])
    save(tmp_path / "b" / "README.md", "not data")
    inputs, output = (
        [tmp_path / "c?.jsonl", tmp_path / "b", tmp_path / "a[1].jsonl"],
        tmp_path / "b/out",
    )
    for _ in range(2):  # the second time, the output lies among the inputs
        run(inputs, output)
        assert read_ids(output) == expected(
            small("plain"), ["c0", "c1", "b/1", "b/2", "b/deep/3", "a[1]"]
        )


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.jsonl",
            '{"content": "x", "url": 1}',
            r'a.jsonl line 1: no field "text" \(it has "content", "url"\); pass column=',
        ),
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b\n', "a.jsonl line 3: not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n{"text": 7}', 'line 2: "text" is 7, not text'),
        ("a.jsonl", '{"text": "a"}\n"b"', "line 2: holds str, not a JSON object"),
        ("a.jsonl", '{"text": "caf\xe9"}'.encode("latin-1"), "line 1: not valid UTF-8 at byte 13"),
        ("a.json", '[{"text": "a"},\n{"txet": "b"}]', "a.json item 2: no field"),
        ("a.json", '[{"text": "a"},\n', "neither JSON Lines nor valid JSON"),
        ("a.jsonl.gz", gzip.compress(jsonl().encode())[:-30], "cannot be read as jsonl: Truncated"),
        ("a.csv", "id,body\n1,x\n", r'no column "text" \(it has "id", "body"\)'),
        ("a.csv", "text,text\na,b\n", 'more than one column "text"'),
        ("a.csv", 'id,text\n1,"a\nb"\n2,one, two\n', "line 4: 3 cells, but the header has 2"),
        ("a.csv", 'id,text\n1,"open\n2,b\n', "line 2: broken quoting"),
        ("a.tsv", 'text\n"Hi" she said\n', "line 2: broken quoting"),
        ("a.csv", "text\ncaf\xe9\n".encode("cp1252"), "line 2: not valid UTF-8"),
        ("a.txt", b"caf\xe9", r"a.txt: not valid UTF-8 at byte 3"),
        ("a.parquet", b"not parquet", "cannot be read as parquet"),
        ("a.parquet", parquet(pa.table({"text": [1]})), 'column "text" holds int64'),
        ("a.parquet", parquet(pa.table({"text": [b"a", b"b", b"\xff"]})), "row 3: not valid UTF-8"),
        ("a.docx", "", "pass input_format="),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
@pytest.mark.parametrize("shard_bytes", [1, 10**6])
def test_a_bad_file_is_refused_with_the_place_and_the_cause(
    tmp_path, name, content, message, shard_bytes
):
    with pytest.raises(DatasetError, match=message):
        run(save(tmp_path / name, content), tmp_path / "out", shard_bytes=shard_bytes)


def test_missing_inputs_and_mixed_folders_are_refused(tmp_path):
    write_jsonl(save(tmp_path / "in" / "a.jsonl", ""), ["a"])
    save(tmp_path / "in" / "LICENSE.txt", "terms")
    for name, message in (
        ("in", "several formats"),
        ("no.jsonl", "no such file"),
        ("*.csv", "no input"),
    ):
        with pytest.raises(DatasetError, match=message):
            run(tmp_path / name, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("shard_bytes", [1, 60, 10**6])
def test_rows_in_equal_rows_out_plus_rows_reported(tmp_path, shard_bytes):
    good, bad = b'{"text": "good"}', [b"{broken", b'{"text": 1}', b'{"text": "\xff"}']
    content = b"\n".join([good, bad[0], b"", good, b'{"text": null}', bad[1], good, bad[2]])
    inputs = [save(tmp_path / name, content) for name in ("a.jsonl", "b.jsonl")]
    summary = run(inputs, tmp_path / "out", skip_bad_rows=True, shard_bytes=shard_bytes)

    [ids] = expected(small("plain"), ["good"])
    assert read_ids(tmp_path / "out") == [ids, ids, None, ids] * 2
    assert (summary["documents"], summary["nulls"], summary["rejected"]) == (6, 2, 6)
    assert [
        (row["file"], row["line"], row["content"].encode(errors="surrogateescape"))
        for row in read_rejected(tmp_path / "out")
    ] == [(str(file), *pair) for file in inputs for pair in zip((2, 6, 8), bad, strict=True)]


def test_a_skipped_row_takes_its_kept_columns_with_it(tmp_path):
    table = pa.table({"id": [1, 2, 3, 4], "text": [b"a", b"\xff", None, b"\xed\xa0\xbe"]})
    path = save(tmp_path / "a.parquet", parquet(table))
    summary = run(path, tmp_path / "out", skip_bad_rows=True, keep=["id"])
    first, last = expected(small("plain"), ["a", "\ufffd"])
    assert read_table(tmp_path / "out").to_pydict() == {
        "id": [1, 3, 4],
        "input_ids": [first, None, last],
    }
    assert summary["surrogates"] == 1 and read_rejected(tmp_path / "out")[0]["row"] == 2


def test_a_document_that_no_engine_can_encode_is_a_bad_row(tmp_path, monkeypatch):
    from raytok import EngineError
    from raytok.engines.cascade import Cascade

    def encode(self, documents, options, honest=Cascade.encode):
        if "poison" in documents.strings:
            raise EngineError("tokenizers cannot encode this text")
        return honest(self, documents, options)

    monkeypatch.setattr(Cascade, "encode", encode)
    path = write_jsonl(tmp_path / "a.jsonl", ["a", "poison", "b"])
    with pytest.raises(DatasetError, match="line 2: tokenizers cannot"):
        run(path, tmp_path / "out")
    assert run(path, tmp_path / "out", skip_bad_rows=True)["rejected"] == 1
    assert read_ids(tmp_path / "out") == expected(small("plain"), ["a", "b"])


def test_a_lone_surrogate_becomes_the_replacement_character_and_is_counted(tmp_path):
    report = field_report("lone_surrogate")
    path = save(tmp_path / "a.jsonl", report["input"]["jsonl_line"])
    assert run(path, tmp_path / "out", folder(report["tokenizer"]))["surrogates"] == 1
    assert read_ids(tmp_path / "out") == [report["expected"]]


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_column_of_messages_is_rendered_by_the_chat_template(tmp_path, name):
    rows = [{"messages": [{"role": "system", "content": "Hi"}]}, {"messages": None}]
    content = jsonl(rows) if name == "a.jsonl" else parquet(pa.Table.from_pylist(rows))
    options = {"column": "messages", "append_eod": "<|endoftext|>"}
    run(save(tmp_path / name, content), tmp_path / "out", folder("smollm2"), **options)
    rendered = "<|im_start|>system\nHi<|im_end|>\n<|im_start|>assistant\n<|endoftext|>"
    assert read_ids(tmp_path / "out") == [*expected(folder("smollm2"), [rendered]), None]
