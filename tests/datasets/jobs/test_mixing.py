"""Weights, a number of tokens, and duplicates. A document's first id says which source it is of."""

import json
import random
from collections import Counter
from functools import partial
from itertools import accumulate, pairwise

import numpy as np
import pytest
from typer.testing import CliRunner

from raytok import DatasetError, SettingsError
from raytok.cli import app
from raytok.datasets.jobs.pack import held, index, order, scatter
from raytok.datasets.options import PackOptions
from tests import jobs
from tests.assets import expected
from tests.hard_text import prose
from tests.jobs import job, parts, read_table, run, stop_after, write_jsonl
from tests.small_tokenizers import small

LENGTH = 512
TEXTS = {
    mark: [f"{mark}{n} " + prose(random.Random(n).choice([9, 60, 400]), n) for n in range(count)]
    for mark, count in {"<s>": 900, "</s>": 200, "<think>": 23}.items()
}
WHOLE = {"length": LENGTH, "strategy": "best-fit"}

pack = partial(jobs.pack, allow_unmarked=True)  # each text begins with its own mark


@pytest.fixture(autouse=True)
def tiny_piles_on_disk(monkeypatch):
    monkeypatch.setattr(held, "MAX_SHARE_OF_MEMORY", 0)
    monkeypatch.setattr(order, "MAX_PILE_WEIGHT", 12_000)
    monkeypatch.setattr(scatter, "FAN_OUT", 4)
    monkeypatch.setattr(index, "DOCUMENTS_PER_RANGE", 300)


def encoded(root, name, texts):
    run(
        write_jsonl(root / f"{name}.jsonl", texts),
        root / name,
        shard_bytes=20_000,
        add_special_tokens=False,
    )
    return root / name


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("sources")
    return [encoded(root, str(n), [None, *texts]) for n, texts in enumerate(TEXTS.values())]


@pytest.fixture(scope="module")
def sources():
    return [list(map(tuple, expected(small("plain"), texts, False))) for texts in TEXTS.values()]


def documents(out):
    """Of rows that cut none."""
    return [
        tuple(row["input_ids"][a:b])
        for row in read_table(out).to_pylist()
        for a, b in pairwise([0, *accumulate(row["seq_lengths"])])
    ]


def stream(out, sources):
    """The documents of rows that follow each other."""
    ids = np.concatenate(read_table(out)["input_ids"].to_pylist())
    starts = np.flatnonzero(np.isin(ids, [each[0][0] for each in sources]))
    return [tuple(each.tolist()) for each in np.split(ids, starts[1:])]


def size(found):
    return sum(map(len, found))


@pytest.mark.parametrize("tokens", [None, 20_000, 150_000])
@pytest.mark.parametrize("shuffle", [None, 3])
def test_each_source_gets_its_share_in_whole_passes_and_a_sample(
    folders, sources, out, tokens, shuffle
):
    weights = 6, 3, 1
    summary = pack(folders, out, **WHOLE, weights=weights, tokens=tokens, shuffle=shuffle)
    counts = Counter(documents(out))
    unit = (
        tokens / 10 if tokens else min(size(s) / w for s, w in zip(sources, weights, strict=True))
    )
    for source, weight, report in zip(sources, weights, summary["mix"], strict=True):
        written = sum(counts[each] * len(each) for each in source)
        assert abs(written - unit * weight) <= max(map(len, source)) / 2 + 1
        passes = int(unit * weight) // size(source)
        assert {counts[each] for each in source} <= {passes, passes + 1}
        assert (report["tokens"], report["passes"]) == (written, written / size(source))
        assert report["share"] == written / summary["tokens"]
    assert tokens or max(counts.values()) == 1
    assert json.loads((out / "_manifest.json").read_text())["mix"] == summary["mix"]


def test_a_sample_is_even_and_follows_the_seed(folders, sources, out):
    samples = []
    for seed in 0, 1:
        pack(folders[0], out, True, **WHOLE, tokens=size(sources[0]) // 3, shuffle=seed)
        samples.append(sample := set(documents(out)))
        thirds = [sources[0][start : start + 300] for start in (0, 300, 600)]
        assert all(70 < len(sample.intersection(third)) < 130 for third in thirds)
    assert len(samples[0] & samples[1]) < len(samples[0]) / 2


@pytest.mark.parametrize("shuffle", [None, 0])
def test_the_mix_holds_in_every_stretch(folders, sources, out, shuffle):
    pack(folders, out, length=64, weights="60,30,10", tokens="0.2M", shuffle=shuffle)
    found, longest = stream(out, sources), max(len(each) for s in sources for each in s)
    for source, share in zip(sources, (0.6, 0.3, 0.1), strict=True):
        excess = np.cumsum([len(each) * ((each[0] == source[0][0]) - share) for each in found])
        assert np.abs(excess).max() < 3 * longest
    own = [each for each in found if each[0] == sources[2][0][0]]
    first, second = own[:23], own[23:46]
    assert sorted(first) == sorted(second) == sorted(sources[2])
    assert (first == second == sources[2]) if shuffle is None else (first != second)


def test_validation_is_set_aside_first_and_is_never_repeated(folders, sources, out, tmp_path):
    summary = pack(folders, out, **WHOLE, weights="1,1,1", tokens=90_000, validation=0.2, shuffle=0)
    aside = documents(tmp_path / "out-validation")
    pack(folders, tmp_path / "plain", **WHOLE, validation=0.2)
    assert sorted(aside) == sorted(documents(tmp_path / "plain-validation"))
    assert not set(aside) & set(documents(out)) and abs(summary["tokens"] - 90_000) < 500


def test_shares_are_of_the_tokens_that_are_written(folders, sources, out):
    for overlong in "drop", "truncate":
        options = WHOLE | {"length": 40, "overlong": overlong}
        pack(folders[:2], out, True, **options, weights="1,1", tokens=20_000)
        own = size(each for each in documents(out) if each[0] == sources[0][0][0])
        assert abs(own - 10_000) <= 20 and abs(size(documents(out)) - own - 10_000) <= 20


def test_dedup_keeps_the_first_copy_across_sources_and_counts_the_rest(sources, tmp_path, out):
    web, code = TEXTS["<s>"], TEXTS["</s>"]
    both = [encoded(tmp_path, "a", web + web[:50]), encoded(tmp_path, "b", web[::9] + code * 2)]
    summary = pack(both, out, length=64, dedup=True)
    assert stream(out, sources) == sources[0] + sources[1]
    assert [each["duplicates"] for each in summary["mix"]] == [50, 300]
    copies = sources[0][:50] + sources[0][::9] + sources[1]
    assert (summary["duplicate_documents"], summary["duplicate_tokens"]) == (350, size(copies))
    summary = pack(both, out, True, **WHOLE, dedup=True, weights="1,1")
    assert (
        summary["mix"][1]["tokens"] == size(sources[1])
        and len(set(documents(out))) == summary["documents"]
    )
    with pytest.raises(DatasetError, match="has no tokens left to mix"):
        pack([both[0], encoded(tmp_path, "c", web)], out, True, **WHOLE, dedup=True, weights="1,1")
    assert documents(out)


def test_labels_are_repeated_with_their_ids(tmp_path, out):
    job(tmp_path, [{"p": "When?", "text": " Six"}] * 2, prompt_column="p")
    [example, _] = read_table(out).to_pylist()
    pack(out, tmp_path / "mix", length=LENGTH, tokens=3 * len(example["labels"]), dedup=True)
    [row] = read_table(tmp_path / "mix").to_pylist()
    assert (row["input_ids"], row["labels"]) == (example["input_ids"] * 3, example["labels"] * 3)


def test_the_bytes_depend_on_no_threads_no_memory_and_no_interruption(
    folders, tmp_path, out, monkeypatch
):
    options = {"length": 64, "weights": "6,3,1", "tokens": 99_000, "shuffle": 1, "dedup": True}
    summary = pack(folders, tmp_path / "unbroken", threads=1, **options)
    for calls in 3, 20, 35, 10**6:
        try:
            resumed = pack(folders, out, progress=stop_after(calls), **options)
        except KeyboardInterrupt:
            continue
    assert resumed["resumed_shards"] and resumed["mix"] == summary["mix"]
    monkeypatch.setattr(held, "MAX_SHARE_OF_MEMORY", 1)
    pack(folders, tmp_path / "held", **options)
    assert parts(out) == parts(tmp_path / "unbroken") == parts(tmp_path / "held")
    with pytest.raises(DatasetError, match="made with weights"):
        pack(folders, out, **options | {"weights": "1,1,1"})


@pytest.mark.slow
def test_a_pools_bytes_are_the_same_and_the_commands_print_each_source(
    folders, tmp_path, monkeypatch
):
    monkeypatch.undo()
    flags = [*map(str, folders), "--length=64", "--weights=50,25,25", "--tokens=40k", "--dedup"]
    flags.append("--allow-unmarked")
    printed = [
        CliRunner().invoke(app, command, catch_exceptions=False).stdout
        for command in (
            ["pack", *flags, f"-o{tmp_path / 'threads'}"],
            ["pack", *flags, f"-o{tmp_path / 'pool'}", "--cpu-workers=2"],
            ["inspect", str(tmp_path / "pool")],
        )
    ]
    assert parts(tmp_path / "threads") == parts(tmp_path / "pool")
    lines = [[line for line in text.splitlines() if line.endswith(" passes")] for text in printed]
    assert lines[0] == lines[1] == lines[2]
    assert [round(float(line.split(", ")[1][:-1])) for line in lines[0]] == [50, 25, 25]


def test_counts_and_weights_are_read_as_they_are_typed():
    for given, tokens in {
        "10B": 10**10,
        "1.5t": 15 * 10**11,
        "2e6": 2 * 10**6,
        "1_000": 1000,
    }.items():
        assert PackOptions(length=8, tokens=given).tokens == tokens
    assert PackOptions(length=8, weights="50%, 50%").weights == (50, 50)


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"weights": "1,2"}, SettingsError, "3 folders, but weights has 2"),
        *(({"weights": each}, SettingsError, "above 0") for each in ("1,0,1", "1,-1,1", "a", "")),
        ({"weights": "1,nan,1"}, SettingsError, "above 0"),
        *(({"tokens": each}, SettingsError, "as 500M") for each in (0, "1.5", "10GB", "1e99")),
        ({"tokens": "1T"}, DatasetError, "the limit is 10,000"),
        ({"tokens": 1}, DatasetError, "too few"),
    ],
    ids=str,
)
def test_a_mix_that_cannot_be_made_is_refused(folders, out, options, kind, message):
    with pytest.raises(kind, match=message):
        pack(folders, out, length=8, **options)
    assert not parts(out)


def test_an_empty_source_is_refused(folders, tmp_path, out):
    with pytest.raises(DatasetError, match="is empty"):
        pack([folders[0], encoded(tmp_path, "none", [None])], out, length=8, weights="1,1")
