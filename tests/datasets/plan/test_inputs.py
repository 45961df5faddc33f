"""Inputs that would be mixed, repeated or left out are refused."""

import shutil

import pytest
from datasets.data_files import SPLIT_KEYWORDS

from raytok import DatasetError
from raytok.datasets.plan.inputs import expand
from tests.file_bytes import save
from tests.jobs import read_ids, read_table, run, write_jsonl, write_rows


@pytest.fixture
def web(tmp_path):
    (web := tmp_path / "web").mkdir()
    write_jsonl(web / "train-0.jsonl", ["a", "b"])
    return web


def test_splits_are_mixed_only_if_their_files_are_named(web, out):
    write_jsonl(web / "Test.jsonl", ["c"])
    for given in web, f"{web}/*.jsonl":
        with pytest.raises(DatasetError, match="holds the splits test and train"):
            run(given, out)
    assert run(sorted(web.iterdir()), out)["documents"] == 3


def test_a_file_is_not_read_twice_under_any_name(web, tmp_path, out):
    (link := tmp_path / "link").symlink_to(web)
    for again in web, web / "train-0.jsonl", link:
        with pytest.raises(DatasetError, match="is given twice"):
            run([web, again], out)


@pytest.mark.parametrize("name", ["more.jsonl.lz4", "part-00001", "more.xlsx", "_more.jsonl"])
def test_a_folder_is_refused_if_data_would_be_left_out(web, out, name):
    write_jsonl(web / name, ["c"])
    with pytest.raises(DatasetError, match=f"{name} may be data, and would be left out"):
        run(web, out)


def test_what_is_kept_beside_data_is_passed_over(web, out):
    for name in "README.md", "LICENSE", "_SUCCESS", "_metadata", "._a.jsonl", "load.py", "a.png":
        (web / name).write_text("no data")
    assert run(web, out)["documents"] == 2


@pytest.mark.parametrize("copy", [shutil.copy, shutil.copy2, shutil.move])
def test_a_copy_of_an_earlier_input_is_not_appended(web, tmp_path, out, copy):
    run(web, out)
    moved, before = copy(web / "train-0.jsonl", tmp_path / "moved.jsonl"), read_ids(out)
    with pytest.raises(DatasetError, match=r"looks like a copy of .*train-0"):
        run(moved, out, append=True)
    assert read_ids(out) == before
    assert (
        run(write_jsonl(tmp_path / "train-0.jsonl", ["c", "d"]), out, append=True)["documents"] == 4
    )


def test_a_kept_column_must_be_in_some_row(tmp_path, out):
    source = write_rows(tmp_path / "a.jsonl", [{"text": "a"}, {"text": "b", "url": None}])
    with pytest.raises(DatasetError, match='no row has the column "ulr"'):
        run(source, out, keep="ulr")
    run(source, out, keep="url")
    assert read_table(out)["url"].to_pylist() == [None, None]


def test_overwriting_is_advised_only_where_it_is_the_remedy(web, tmp_path, out):
    run(web, out)
    new = write_jsonl(tmp_path / "new.jsonl", ["c"])
    for inputs, options, advice in [
        (new, {}, "append=True"),
        ([web, new], {}, "append=True"),
        (new, {"append": True, "max_length": 3}, "append only what fits"),
    ]:
        with pytest.raises(DatasetError, match=advice) as refusal:
            run(inputs, out, **options)
        assert "overwrite" not in str(refusal.value).partition(";")[2]


def make(folder, *names):
    for name in names:
        save(folder / name, "x")
    return folder


def listed(given, folder):
    return [file.name.removeprefix(f"{folder}/") for file in expand(given, None)]


@pytest.mark.parametrize(
    "word", [word for words in [*SPLIT_KEYWORDS.values()][1:] for word in words]
)
@pytest.mark.parametrize("train", SPLIT_KEYWORDS["train"])
def test_splits_are_known_by_the_words_that_datasets_knows(tmp_path, train, word):
    make(tmp_path, f"files/{train}.jsonl", f"files/{word}_0.jsonl")
    make(tmp_path, f"folders/{train}/a.jsonl", f"folders/{word}/a.jsonl")
    for folder in "files", "folders":
        with pytest.raises(DatasetError, match=" and ".join(sorted([train, word]))):
            expand(tmp_path / folder, None)


@pytest.mark.parametrize(
    "names",
    [
        ["data/train-00000-of-00001.parquet", "data/unsupervised-00000-of-00001.parquet"],
        ["a.jsonl", "training_data/train.jsonl", "training_data/test.jsonl"],
    ],
)
def test_other_ways_to_name_a_split_are_known(tmp_path, names):
    with pytest.raises(DatasetError, match="holds the splits"):
        expand(make(tmp_path, *names), None)


def test_one_split_may_have_two_names(tmp_path):
    names = ["contest.jsonl", "train.jsonl", "training.jsonl"]
    assert listed(make(tmp_path, *names), tmp_path) == names


def test_a_folder_that_begins_with_an_underscore_is_passed_over_only_if_it_is_a_tools(tmp_path):
    make(tmp_path, "a.jsonl", "_temporary/0/b.jsonl", "_delta_log/0.json", "_notes/README.md")
    assert listed(tmp_path, tmp_path) == ["a.jsonl"]
    with pytest.raises(DatasetError, match=r"_2024/b\.jsonl may be data"):
        expand(make(tmp_path, "_2024/b.jsonl"), None)
    assert listed([tmp_path / "_2024"], tmp_path) == ["_2024/b.jsonl"]


@pytest.mark.parametrize(
    ("configs", "message"),
    [
        (
            "[{config_name: en, data_files: a/*}, {config_name: fr, data_dir: b}]",
            r"2 configs \(en, fr\) and no single default; .* as in '.*/a/\*'",
        ),
        (
            "[{config_name: x, data_files: [{split: b, path: b/*}, {split: train, path: [a/*]}]}]",
            r"splits b and train, .* as in '.*/a/\*'",
        ),
        (
            "[{config_name: en, data_dir: a, default: true}, {config_name: fr, data_dir: b}]",
            r"default config in its README\.md leaves out b/0\.jsonl",
        ),
        ("[{config_name: en, data_files: 7}]", r"README\.md cannot be read"),
        ("[unclosed", r"README\.md cannot be read"),
    ],
)
def test_a_copy_of_a_dataset_is_refused_if_its_configs_would_be_mixed(tmp_path, configs, message):
    save(tmp_path / "README.md", f"---\r\nconfigs: {configs}\r\n---\r\n# Tides")
    with pytest.raises(DatasetError, match=message):
        expand(make(tmp_path, "a/0.jsonl", "b/0.jsonl"), None)


@pytest.mark.parametrize(
    "card",
    [
        "---\nconfigs: [{config_name: default, data_dir: b}, {config_name: 1, data_dir: a}]\n---\n",
        "---\nconfigs: [en, fr]\n---\n",
        "---\nlicense: [mit\n---\nconfigs: are in the text",
    ],
)
def test_a_card_does_not_hinder_a_folder_that_has_one_configs_files(tmp_path, card):
    save(tmp_path / "README.md", card)
    assert listed(make(tmp_path, "a/0.jsonl"), tmp_path) == ["a/0.jsonl"]
