"""Piles are made tiny here, so that a few hundred documents take every path."""

import json
import random
from collections import Counter
from itertools import accumulate, chain, pairwise

import numpy as np
import pytest

from raytok import DatasetError, SettingsError
from raytok.datasets.jobs.merge import merge
from raytok.datasets.jobs.pack import held, order, scatter
from raytok.datasets.jobs.pack.strategies import _assign_rows
from tests.assets import expected, folder
from tests.hard_text import prose
from tests.jobs import (
    pack,
    parts,
    read_megatron,
    read_table,
    run,
    stop_after,
    write_jsonl,
    write_rows,
)
from tests.small_tokenizers import small

LENGTH = 96
TEXTS = [f"{n} " + prose(random.Random(n).choice([5, 30, 90, 150, 900]), n) for n in range(300)]


@pytest.fixture(autouse=True)
def tiny_piles_on_disk(monkeypatch):
    monkeypatch.setattr(held, "MAX_SHARE_OF_MEMORY", 0)
    monkeypatch.setattr(order, "MAX_PILE_WEIGHT", 4000)
    monkeypatch.setattr(scatter, "FAN_OUT", 3)


@pytest.fixture(scope="module")
def tokens(tmp_path_factory):
    root = tmp_path_factory.mktemp("tokens")
    run(write_jsonl(root / "in.jsonl", [None, *TEXTS]), root / "tokens", shard_bytes=9000)
    return root / "tokens"


@pytest.fixture(scope="module")
def documents():
    return expected(small("plain"), TEXTS)


def sequences(out, column="input_ids"):
    found = []
    for row in read_table(out).to_pylist():
        assert sum(row["seq_lengths"]) == len(row[column]) and min(row["seq_lengths"]) > 0
        found += [row[column][a:b] for a, b in pairwise([0, *accumulate(row["seq_lengths"])])]
    return found


def validation_of(out):
    return out.with_name(f"{out.name}-validation")


def flat(rows):
    return list(chain.from_iterable(rows))


def numbers_in(stream, documents):
    """Which documents a stream of ids is made of."""
    numbers, at = [], 0
    while at < len(stream):
        [number] = [n for n, ids in enumerate(documents) if stream[at : at + len(ids)] == ids]
        numbers.append(number)
        at += len(documents[number])
    return numbers


@pytest.mark.parametrize("length", [1, LENGTH, 9000, 10**6])
def test_concat_cuts_the_whole_stream_into_full_rows(tokens, documents, out, length):
    summary, stream = pack(tokens, out, length=length), flat(documents)
    rows = read_table(out)["input_ids"].to_pylist()
    assert rows == [stream[at : at + length] for at in range(0, len(stream), length)]
    ends = {*accumulate(map(len, documents)), *range(length, len(stream), length)}
    assert list(accumulate(map(len, sequences(out)))) == sorted(ends)
    assert summary["tokens"] == summary["input_tokens"] == len(stream) and summary["rows"] == len(
        rows
    )


@pytest.mark.parametrize("shuffle", [None, 0])
@pytest.mark.parametrize("overlong", ["split", "truncate", "drop"])
def test_best_fit_keeps_documents_whole_and_accounts_for_every_token(
    tokens, documents, out, overlong, shuffle
):
    summary = pack(
        tokens, out, length=LENGTH, strategy="best-fit", overlong=overlong, shuffle=shuffle
    )
    wanted = {
        "split": [ids[at : at + LENGTH] for ids in documents for at in range(0, len(ids), LENGTH)],
        "truncate": [ids[:LENGTH] for ids in documents],
        "drop": [ids for ids in documents if len(ids) <= LENGTH],
    }[overlong]
    assert sorted(sequences(out)) == sorted(wanted)
    assert max(map(len, read_table(out)["input_ids"])) == LENGTH
    lost = summary["dropped_tokens"] + summary["truncated_tokens"]
    assert (summary["tokens"], lost) == (
        len(flat(wanted)),
        len(flat(documents)) - len(flat(wanted)),
    )


def test_best_fit_fills_rows_as_the_obvious_algorithm_does():
    for seed in range(30):
        lengths, rooms = np.random.default_rng(seed).integers(1, 51, 80), []
        for size in sorted(lengths, reverse=True):
            room = min((room for room in rooms if room >= size), default=None)
            rooms.remove(room) if room else None
            rooms.append((room or 50) - size)
        assert sorted(50 - np.bincount(_assign_rows(lengths, 50), lengths)) == sorted(rooms)


def test_a_shuffle_is_of_all_the_input_and_follows_from_its_seed(tokens, documents, tmp_path):
    run(tokens.parent / "in.jsonl", other := tmp_path / "one shard", format="megatron")
    for name, source, seed, threads in ("a", tokens, 7, 1), ("b", other, 7, 3), ("c", tokens, 8, 2):
        pack(source, tmp_path / name, length=LENGTH, shuffle=seed, threads=threads)
    assert parts(tmp_path / "a") == parts(tmp_path / "b") != parts(tmp_path / "c")
    numbers = numbers_in(flat(sequences(tmp_path / "a")), documents)
    assert sorted(numbers) == list(range(300))
    # Each third of the input is spread over each third of the output, and neighbours are parted.
    cells = Counter((place // 100, number // 100) for place, number in enumerate(numbers))
    assert len(cells) == 9 and min(cells.values()) > 20
    assert sum(b == a + 1 for a, b in pairwise(numbers)) < 6


@pytest.mark.parametrize("shuffle", [None, 1])
def test_validation_takes_its_share_of_whole_documents(tokens, documents, out, shuffle):
    summary = pack(tokens, out, length=LENGTH, validation=0.1, shuffle=shuffle)
    train, held = (numbers_in(flat(sequences(f)), documents) for f in (out, validation_of(out)))
    assert sorted(train + held) == list(range(300))
    assert 15 < len(held) < 45
    assert summary["tokens"] + summary["validation"]["tokens"] == len(flat(documents))
    pack(tokens, out, length=LENGTH, overwrite=True)
    assert not list(validation_of(out).glob("*"))


@pytest.mark.parametrize("strategy", ["concat", "best-fit"])
@pytest.mark.slow
def test_packing_carries_on_from_any_point_to_the_same_bytes(
    tokens, tmp_path, strategy, monkeypatch
):
    monkeypatch.setattr(order, "MAX_PILE_WEIGHT", 5000)
    options = {
        "length": LENGTH,
        "shuffle": 3,
        "validation": 0.2,
        "strategy": strategy,
        "overlong": "drop",
    }
    calls, whole = [], tmp_path / "whole"
    wanted = pack(tokens, whole, progress=lambda *_: calls.append(1), **options)
    for stop in range(len(calls)):
        with pytest.raises(KeyboardInterrupt):
            pack(tokens, out := tmp_path / str(stop), progress=stop_after(stop), **options)
        again = []
        summary = pack(tokens, out, progress=lambda *_, again=again: again.append(1), **options)
        assert len(again) <= len(calls) - stop + 4  # each stage reports once as it begins
        assert (parts(out), parts(validation_of(out))) == (
            parts(whole),
            parts(validation_of(whole)),
        )
        assert summary["dropped_tokens"] == wanted["dropped_tokens"] > 0
    assert len(calls) > 12 and not (whole / "_work").exists()
    assert pack(tokens, whole, progress=stop_after(0), **options)["rows"] == wanted["rows"]
    max(whole.glob("part-*")).unlink()
    pack(tokens, whole, **options)
    assert parts(whole) == parts(out)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shuffle": 3, "validation": 0.2, "overlong": "drop"},
        {"shuffle": 3, "strategy": "best-fit", "overlong": "truncate"},
        {"shuffle": 1, "length": 9000, "format": "nanotron"},
    ],
)
def test_input_that_fits_in_memory_is_not_spilled_and_gives_the_same_bytes(
    tokens, tmp_path, monkeypatch, options
):
    on_disk = pack(tokens, tmp_path / "a", **{"length": LENGTH} | options)
    monkeypatch.setattr(held, "MAX_SHARE_OF_MEMORY", 0.25)
    monkeypatch.setattr(scatter, "write_runs", None)
    in_memory = pack(tokens, tmp_path / "b", **{"length": LENGTH} | options)
    assert in_memory | {"seconds": 0} == on_disk | {"seconds": 0}
    for split in "", "-validation":
        assert parts(tmp_path / f"b{split}") == parts(tmp_path / f"a{split}")


def test_labels_stay_with_their_ids(tmp_path, out):
    rows = [{"q": text[:9], "text": text[9:]} for text in TEXTS[:40]]
    source = write_rows(tmp_path / "in.jsonl", rows)
    learned = run(source, tmp_path / "a", folder("smollm2"), prompt_column="q")["learned"]
    summary = pack(tmp_path / "a", out, length=2000, shuffle=1)
    before = [tuple(row.values()) for row in read_table(tmp_path / "a").to_pylist()]
    after = zip(sequences(out), sequences(out, "labels"), strict=True)
    assert sorted(after) == sorted(before) and summary["learned"] == learned
    with pytest.raises(DatasetError, match="hold no labels"):
        pack(tmp_path / "a", tmp_path / "c", length=9, format="megatron")


def test_the_other_formats_hold_the_same_rows(tokens, tmp_path):
    for kind in "parquet", "arrow", "megatron", "nanotron":
        pack(tokens, tmp_path / kind, length=LENGTH, shuffle=1, format=kind)
    rows = read_table(tmp_path / "parquet")
    assert read_table(tmp_path / "arrow").to_pylist() == rows.to_pylist()
    merge(tmp_path / "megatron", tmp_path / "all")
    assert read_megatron(tmp_path / "all")[1] == rows["input_ids"].to_pylist()
    pack_files = sorted(tmp_path.glob("nanotron/*.ds"))
    assert flat(np.fromfile(path, "<u2") for path in pack_files) == flat(
        sequences(tmp_path / "parquet")
    )


def test_what_cannot_be_packed_is_refused(tokens, tmp_path, out):
    source = tokens.parent / "in.jsonl"
    run(source, tmp_path / "nfc", small("nfc"))
    run(source, damaged := tmp_path / "damaged", format="nanotron")
    (damaged / "part-00000.ds").write_bytes((damaged / "part-00000.ds").read_bytes()[::-1])
    pack(tokens, out, length=LENGTH)
    for inputs, output, message in [
        ([tokens, tmp_path / "nfc"], tmp_path / "x", "another tokenizer"),
        (damaged, tmp_path / "x", r"part-00000\.ds is missing or damaged"),
        (out, tmp_path / "x", "is packed"),
        (tmp_path, tmp_path / "x", "has no _manifest.json"),
        (tokens, tokens, "is an input"),
        (tokens, tmp_path / "nfc", "another tokenizer.*overwrite=True"),
        (tokens, out, "length=96, not 5"),
    ]:
        with pytest.raises(DatasetError, match=message):
            pack(inputs, output, length=5)
    for options in {"length": 0}, {"validation": 1}, {"strategy": "best-fit", "format": "nanotron"}:
        with pytest.raises(SettingsError):
            pack(tokens, out, **{"length": 5} | options)
    assert json.loads((out / "_manifest.json").read_text())["complete"]


def test_an_empty_folder_packs_to_nothing(tmp_path, out):
    run(write_jsonl(tmp_path / "in.jsonl", [None]), tmp_path / "empty")
    assert pack(tmp_path / "empty", out, length=5, shuffle=1)["rows"] == 0
