"""A row of JSON may take several lines anywhere in a file, and a broken one costs no other."""

import json
import random

import pytest

from raytok import DatasetError
from raytok.datasets.readers import json_scanner, jsonl, lines
from tests.assets import expected
from tests.file_bytes import save
from tests.jobs import read_ids, read_rejected, run
from tests.small_tokenizers import small

OUTER = '{"text":"outer",\n "refs":[\n {"text":"inner"}\n ]}\n'


@pytest.fixture(params=["scanner", "python"])
def small_blocks(request, monkeypatch):
    """A file's head then shows little of it, and rows span the blocks that it is read in."""
    monkeypatch.setattr(lines, "_HEAD_BYTES", 40)
    monkeypatch.setattr(lines.Text.read, "__defaults__", (128,))
    monkeypatch.setattr(json_scanner, "SLOW_BYTES", 10)
    if request.param == "python":
        monkeypatch.setattr(jsonl, "scan", None)


@pytest.mark.parametrize("skip_bad_rows", [False, True])
def test_an_object_of_several_lines_may_come_late(tmp_path, out, skip_bad_rows):
    path = save(tmp_path / "a.jsonl", '{"text":"one"}\n' * 9000 + OUTER + '{"text":"one"}\n')
    summary = run(path, out, skip_bad_rows=skip_bad_rows)
    one, outer = expected(small("plain"), ["one", "outer"])
    assert read_ids(out) == [one] * 9000 + [outer, one] and not summary["rejected"]


@pytest.mark.parametrize("shard_bytes", [1, 10**6])
@pytest.mark.parametrize(
    "bad",
    [
        '{\n  "text": "cut o',
        '{\n  "text": "cut",\n  "refs": [\n    {"text": "inner"}',
        '{\n"refs": [\n{"text": "inner"}\n],\n"text":',
        '{\n  "text": oops,\n  "refs": [\n    {"text": "inner"}\n  ]\n}',
        '{\n  "refs": [\n    {"text": "no"}\n    {"text": "commas"}\n    {"text": "here"}\n  ]\n}',
    ],
)
def test_only_the_broken_object_is_set_aside(tmp_path, out, bad, shard_bytes):
    first, last = (json.dumps({"text": text}, indent=2) for text in ("one", "two"))
    path = save(tmp_path / "a.json", f"{first}\n{bad}\n\n{last}\n")
    with pytest.raises(DatasetError, match="line 4: not valid JSON"):
        run(path, out, shard_bytes=shard_bytes)
    run(path, out, shard_bytes=shard_bytes, skip_bad_rows=True)
    assert read_ids(out) == expected(small("plain"), ["one", "two"])
    assert [(row["line"], row["content"]) for row in read_rejected(out)] == [(4, bad)]


def test_the_halves_of_two_rows_are_not_joined(tmp_path, out):
    path = save(tmp_path / "a.jsonl", '{"text": "one"}\n{"text": "High,\n water"}\n')
    run(path, out, skip_bad_rows=True)
    assert read_ids(out) == expected(small("plain"), ["one"])


@pytest.mark.parametrize("seed", range(4))
def test_rows_that_are_cut_off_anywhere_cost_no_other(tmp_path, out, small_blocks, seed):
    generator = random.Random(seed)
    content, texts, bad_lines = '{"text": "a first row that fills the head"}\n', [], []
    for number in range(150):
        text = f"{number} " + "".join(generator.choices('{}[],:"\\\n a', k=8))
        fields = [("text", text), ("refs", [{"text": "inner"}] * 2), ("in", {"text": "inner"})]
        row = json.dumps(dict(generator.sample(fields, 3)), indent=generator.choice([None, 1, 4]))
        if generator.random() < 0.3:
            row = row[: generator.randrange(1, len(row))]
            bad_lines.append(content.count("\n") + 1)
        else:
            texts.append(text)
        content += row + generator.choice(["\n", "\r\n", "\n\n"])
    path = save(tmp_path / "a.jsonl", content)
    run(path, out, skip_bad_rows=True, shard_bytes=[700, 1500, 4000, 10**6][seed])
    assert read_ids(out)[1:] == expected(small("plain"), texts)
    assert [row["line"] for row in read_rejected(out)] == bad_lines


def test_a_file_whose_rows_are_all_indented_is_still_divided(tmp_path, out):
    path = save(tmp_path / "a.jsonl", '  {"text": "one"}\n' * 5)
    assert run(path, out, shard_bytes=1)["shards"] == 5


def test_lone_surrogates_count_only_in_the_fields_that_are_read(tmp_path, out):
    line = r'{"text": "\ud83c\udf0a \uD83C \\ud800 \\\udc00\ud800", "title": "\ud800", "n": NaN}'
    assert run(save(tmp_path / "a.jsonl", line), out)["surrogates"] == 3
    assert read_ids(out) == expected(small("plain"), ["🌊 \ufffd \\ud800 \\\ufffd\ufffd"])
