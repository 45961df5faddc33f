import json
import pickle
import shutil

import pytest
import tokenizers
from transformers import PreTrainedTokenizerFast

import raytok
from raytok import LoadError, SettingsError
from tests.assets import HUB, expected, field_report, folder, oracle
from tests.small_tokenizers import edited, small


def load(source, **options):
    return raytok.Tokenizer.load(source, "reference", **options)


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(small("plain"), tmp_path / "copy")


@pytest.mark.parametrize("name", HUB)
@pytest.mark.slow
def test_a_hub_id_loads_the_publishers_file(name):
    text = "High tide at  6:42.\n"
    assert [load(HUB[name]).encode(text)] == expected(folder(name), [text])


def test_the_hub_client_gets_revision_cache_dir_and_token(monkeypatch, copy):
    import huggingface_hub

    calls = []

    def download(repository, filename, **options):
        calls.append((repository, options))
        if filename != "tokenizer.json":
            raise huggingface_hub.errors.LocalEntryNotFoundError(filename)
        return copy / filename

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    options = {"revision": "v2", "cache_dir": "somewhere", "token": "secret"}
    load("maker/model", **options)
    assert calls and all(call == ("maker/model", options) for call in calls)


def test_a_folder_a_file_and_a_renamed_file_with_a_bom_load_alike(copy):
    renamed = copy / "other.json"
    renamed.write_text((copy / "tokenizer.json").read_text(), encoding="utf-8-sig")
    for source in (copy, str(copy), copy / "tokenizer.json", renamed):
        assert [load(source).encode("the tide")] == expected(copy, ["the tide"])


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("tokenizer.json", b"", "EOF while parsing"),
        ("tokenizer.json", b"version https://git-lfs", "line 1 column 1"),
        ("tokenizer.json", b"\xff\xfe", "cannot read tokenizer.json as text"),
        ("tokenizer.json", b'{"model": {"type": "Runes"}}', "not a tokenizer.json"),
        ("tokenizer_config.json", b"{", "tokenizer_config.json is not valid JSON"),
        ("tokenizer_config.json", b"[]", "does not hold a JSON object"),
    ],
)
def test_a_broken_file_is_named_with_the_cause(copy, file, content, message):
    (copy / file).unlink() if content is None else (copy / file).write_bytes(content)
    with pytest.raises(LoadError, match=message):
        load(copy)


@pytest.mark.parametrize("source", ["./nowhere", "/no/where", "nowhere.json", "a/b/c"])
def test_a_missing_path_is_not_looked_for_on_the_hub(source):
    with pytest.raises(LoadError, match=r"no such file or folder$"):
        load(source)


def test_saved_truncation_and_padding_are_ignored(tmp_path):
    report = field_report("baked_truncation")
    saved = tokenizers.Tokenizer.from_file(str(folder("gpt2") / "tokenizer.json"))
    saved.enable_truncation(report["input"]["enable_truncation"])
    saved.enable_padding(length=32)
    saved.save(str(tmp_path / "tokenizer.json"))
    for engine in ("cpu", "reference"):
        tokenizer = raytok.Tokenizer.load(tmp_path, engine)
        assert tokenizer.encode(report["input"]["text"]) == report["expected"]


def test_bos_and_eos_follow_the_post_processor_unless_overridden(copy, tmp_path):
    bos, eos = map(oracle(copy).token_to_id, ("<s>", "</s>"))
    [text] = expected(copy, ["tide"], add_special_tokens=False)
    assert load(copy).encode("tide") == [bos, *text, bos, bos]
    assert load(copy, add_bos=False, add_eos=True).encode("tide") == [*text, bos, bos]

    bare = edited(copy, tmp_path, lambda layout: layout.update(post_processor=None))
    config = {"bos_token": {"content": "<s>"}, "eos_token": "</s>", "add_bos_token": True}
    (bare / "tokenizer_config.json").write_text(json.dumps(config))
    assert load(bare).encode("tide") == text
    assert load(bare, add_eos=True).encode("tide") == [*text, eos]
    assert load(bare, add_bos="config", add_eos="config").encode("tide") == [bos, *text]
    assert load(bare, add_bos=True).encode("tide", add_special_tokens=False) == text


def test_an_override_that_cannot_be_met_is_refused(copy, tmp_path):
    bare = edited(copy, tmp_path, lambda layout: layout.update(post_processor=None))
    with pytest.raises(LoadError, match="needs a bos_token, but none is named"):
        load(bare, add_bos=True)
    with pytest.raises(LoadError, match=r"needs a tokenizer_config\.json"):
        load(bare, add_eos="config")
    with pytest.raises(SettingsError, match="add_bos is 'yes'"):
        load(bare, add_bos="yes")


def test_a_spec_survives_pickling():
    spec = load(small("plain"))._core.spec
    assert pickle.loads(pickle.dumps(spec)) == spec


def test_a_token_that_only_the_config_lists_is_whole_unless_the_file_alone_is_asked_for(copy):
    size, text = oracle(copy).get_vocab_size(), "a <tool> <pad>b"
    listed = {str(size): {"content": "<tool>", "lstrip": True, "special": False}}
    config = {"added_tokens_decoder": listed, "pad_token": "<pad>"}
    (copy / "tokenizer_config.json").write_text(json.dumps(config))
    theirs = PreTrainedTokenizerFast.from_pretrained(copy).encode(text)
    followed = raytok.Tokenizer.load(copy, "cpu")
    assert followed.encode(text) == theirs and size in theirs
    assert pickle.loads(pickle.dumps(followed)).encode(text) == theirs
    assert [load(copy, added_tokens="file").encode(text)] == expected(copy, [text]) != [theirs]
    with pytest.raises(SettingsError, match='"config" or "file"'):
        load(copy, added_tokens=True)


def test_a_template_may_be_in_chat_template_json(copy):
    (copy / "chat_template.json").write_text('{"chat_template": "<{{ messages[0].content }}>"}')
    assert load(copy).render_chat([{"role": "user", "content": "a"}]) == "<a>"
