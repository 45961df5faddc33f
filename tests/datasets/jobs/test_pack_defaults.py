"""What `pack` does when it is told nothing: it cuts no example, and leaks no validation."""

import shutil

import datasets
import duckdb
import pandas as pd
import pyarrow.parquet as pq
import pytest

from raytok import DatasetError
from raytok.datasets.jobs.merge import merge
from tests.assets import folder
from tests.datasets.jobs.test_packing import TEXTS, sequences
from tests.jobs import A, U, pack, read_ids, read_table, run, write_jsonl, write_rows


@pytest.fixture
def encode(tmp_path):
    def encoded(name, rows, append=False, **options):
        source = write_rows(tmp_path / f"{name}{append}.jsonl", rows)
        run(source, tmp_path / name, folder("smollm2"), append=append, **options)
        return tmp_path / name

    return encoded


@pytest.fixture
def chats(encode):
    """In five of them, the answer begins after 100 ids."""
    rows = [{"text": [U("tide " * (120 if n < 5 else n)), A(f"{n}")]} for n in range(30)]
    return encode("chats", rows, labels="assistant")


def test_examples_stay_whole_and_ones_that_are_too_long_are_refused(chats, out):
    for options in {}, {"strategy": "best-fit"}:
        with pytest.raises(DatasetError, match=r"5 examples are longer than 100.*overlong="):
            pack(chats, out, length=100, **options)
        assert not out.exists()
    pack(chats, out, length=200)
    assert sorted(sequences(out)) == sorted(read_ids(chats))
    for options in {"strategy": "concat"}, {"overlong": "split"}:
        summary = pack(chats, out, length=100, overwrite=True, **options)
        assert summary["tokens"] == summary["input_tokens"]


def test_an_example_that_truncation_leaves_nothing_to_learn_is_dropped(chats, out):
    assert pack(chats, out, length=100, overlong="truncate")["dropped_documents"] == 5
    assert sorted(sequences(out)) == sorted(read_ids(chats)[5:])


def test_folders_that_do_not_go_together_are_refused(chats, encode, tmp_path, out):
    rows = [{"text": text} for text in TEXTS[:5]]
    bare, ended = encode("bare", rows), encode("ended", rows, append_eod="<|endoftext|>")
    (link := tmp_path / "link").symlink_to(bare)
    for inputs, options, message in [
        ([bare, ended], {}, "mark where documents begin and end differently"),
        ([bare, chats], {}, "only one of .* has labels"),
        ([bare, link], {}, "given twice"),
        ([bare], {"format": "megatron", "strategy": "best-fit"}, "would lose their boundaries"),
    ]:
        with pytest.raises(DatasetError, match=message):
            pack(inputs, out, length=500, **options)
    with pytest.raises(DatasetError, match="given twice"):
        merge([bare, bare], out)
    assert not out.exists()
    for marked in ended, encode("turns", [{"text": [U("a"), A("b")]}]):
        assert pack(marked, out, length=500, format="megatron", overwrite=True)["rows"]


@pytest.mark.parametrize("format", ["parquet", "arrow", "megatron", "nanotron"])
def test_unmarked_documents_are_joined_only_if_that_is_allowed(encode, out, format):
    bare = encode("bare", [{"text": text} for text in TEXTS[:5]])
    with pytest.raises(DatasetError, match=r"no BOS, EOS or EOD.*append_eod.*allow_unmarked=True"):
        pack(bare, out, length=50, format=format)
    assert not out.exists()
    summary = pack(bare, out, length=50, format=format, allow_unmarked=True)
    assert summary["tokens"] == sum(map(len, read_ids(bare)))


def test_a_documents_side_depends_only_on_its_ids_and_the_share(encode, tmp_path):
    def sides(inputs, **options):
        pack(inputs, tmp_path / "rows", length=999, strategy="best-fit", overwrite=True, **options)
        return [set(map(tuple, sequences(tmp_path / name))) for name in ("rows", "rows-validation")]

    rows = [{"text": text} for text in TEXTS]
    train, held = sides(first := encode("first", rows[:200]), validation=0.2)
    assert 25 < len(held) < 55 and len(train | held) == 200
    copy = shutil.copytree(first, tmp_path / "copy")
    assert sides([first, copy], validation=0.2, shuffle=5) == [train, held]
    encode("first", rows[200:], append=True)
    more_train, more_held = sides(first, validation=0.2, shuffle=6)
    assert train < more_train and held < more_held and not more_train & more_held


def test_a_share_that_sets_nothing_aside_is_refused(encode, out):
    few = encode("few", [{"text": text} for text in "abc"], append_eod="<|endoftext|>")
    with pytest.raises(DatasetError, match="sets none of the 3 documents aside"):
        pack(few, out, length=9, validation=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("length", [64, 10**6], ids=["many rows", "one row"])
def test_the_obvious_call_of_each_library_reads_just_the_training_rows(tmp_path, length):
    run(write_jsonl(tmp_path / "in.jsonl", TEXTS), tmp_path / "ids")
    pack(tmp_path / "ids", rows := tmp_path / "rows", length=length, validation=0.1)
    for each in tmp_path / "ids", rows, tmp_path / "rows-validation":
        wanted = read_table(each)["input_ids"].to_pylist()
        assert pq.read_table(each)["input_ids"].to_pylist() == wanted
        assert list(map(list, pd.read_parquet(each)["input_ids"])) == wanted
        query = f"select input_ids from read_parquet('{each}')"
        assert [ids for (ids,) in duckdb.sql(query).fetchall()] == wanted
        [split] = datasets.load_dataset(str(each)).values()
        assert list(split["input_ids"]) == wanted
