"""A job puts one BOS, EOS and EOD where they belong, and none anywhere else."""

import json

import pytest

import raytok
from raytok import SettingsError
from tests.assets import expected, folder, oracle
from tests.cli.test_commands import invoke
from tests.jobs import A, S, U, job, learned, read_ids, read_table, write_rows

EOD, EOS = "<|endoftext|>", "<|im_end|>"


def ids(*texts, name="smollm2", split=False):
    return expected(folder(name), list(texts), False, split)


@pytest.mark.parametrize("ending", ["", EOS, EOS + "\n", EOS * 2])
def test_a_completion_ends_with_exactly_one_eos_which_is_learned(tmp_path, out, ending):
    job(tmp_path, [{"prompt": "Tide:", "text": " low" + ending}], prompt_column="prompt")
    assert read_ids(out) == ids("Tide: low" + EOS) and learned(out, "smollm2") == [[" low" + EOS]]


@pytest.mark.parametrize(("eod", "ending"), [(EOS, EOS), (EOD, EOS + EOD)])
def test_an_eod_follows_a_completions_eos_unless_it_is_that_token(tmp_path, out, eod, ending):
    job(tmp_path, [{"q": "Tide:", "text": " low"}], prompt_column="q", append_eod=eod)
    assert learned(out, "smollm2") == [[" low" + ending]]


def test_a_completion_goes_without_an_eos_only_if_asked(tmp_path, out):
    source = write_rows(tmp_path / "a.jsonl", rows := [{"q": "Tide:", "text": " low"}])
    raytok.encode_files(source, out, tokenizer=folder("smollm2"), add_eos=False, prompt_column="q")
    assert read_ids(out) == ids("Tide: low")
    (tmp_path / "tokenizer.json").write_bytes((folder("smollm2") / "tokenizer.json").read_bytes())
    with pytest.raises(SettingsError, match=r"files name none.*append_eod=.*add_eos=False"):
        raytok.encode_files(source, out, tokenizer=tmp_path, overwrite=True, prompt_column="q")
    assert job(tmp_path, [*rows, {"q": "Tide:", "text": ""}], prompt_column="q")["unlearned"] == 1


@pytest.mark.parametrize("name", ["llama3", "roberta", "llama2"])
@pytest.mark.parametrize("options", [{}, {"max_length": 50}, {"prompt_column": "q"}], ids=str)
def test_a_bos_or_eos_that_the_text_has_is_not_doubled(tmp_path, out, name, options):
    [framed] = expected(folder(name), [""])
    bos, *eos = (oracle(folder(name)).id_to_token(token_id) for token_id in framed)
    texts = [f"{bos}High water{''.join(eos)}", "Low water"]
    job(tmp_path, [{"q": None, "text": text} for text in texts], name, **options)
    rows = [*ids(texts[0], name=name), *expected(folder(name), texts[1:])]
    assert [got[: len(row)] for got, row in zip(read_ids(out), rows, strict=True)] == rows
    assert all(row.count(token) == 1 for row in read_ids(out) for token in framed)


@pytest.mark.parametrize("file", ["a.jsonl", "a.parquet"])
@pytest.mark.parametrize("limit", [None, 99])
def test_an_eod_only_ends_a_document(tmp_path, out, file, limit):
    texts = ["", "Ebb", f"Ebb{EOD}", f"a {EOD} b {EOS} c", f"{EOD}a{EOD}"]
    summary = job(
        tmp_path, [{"text": t} for t in texts], file=file, append_eod=EOD, max_length=limit
    )
    [eod], [inner, first] = ids(EOD), ids(f"a {EOD} b ", f"{EOD}a", split=True)
    wanted = [[], *ids("Ebb" + EOD) * 2, inner + ids(f"{EOS} c{EOD}")[0], first + eod]
    assert read_ids(out) == wanted and summary["literal_eods"] == 2
    assert summary["special_tokens"] == 1


@pytest.mark.parametrize("options", [{}, {"max_length": 99}, {"prompt_column": "q"}], ids=str)
def test_beside_an_eod_no_bos_or_eos_is_inside_a_document(tmp_path, out, options):
    text = "use <s>old</s> price"
    rows = [{"q": None, "text": each} for each in (text, f"<s>{text}</s>")]
    summary = job(tmp_path, rows, "llama2", append_eod="</s>", **options)
    [plain] = ids(text, name="llama2", split=True)
    assert read_ids(out) == [[1, *plain, 2]] * 2 and summary["literal_eods"] == 4


@pytest.mark.parametrize(("eod", "count"), [(None, 3), ("</s>", 1)])
def test_special_tokens_that_stay_in_documents_are_counted_and_printed(tmp_path, out, eod, count):
    source = write_rows(tmp_path / "a.jsonl", [{"text": "a <unk> b <s>c</s> d"}, {"text": "e"}])
    flags = ["--append-eod", eod] if eod else []
    line = invoke("encode", source, "-t", folder("llama2"), "-o", out, *flags).stdout
    assert f"; {count} special tokens are inside documents" in line and 0 in read_ids(out)[0]


def test_an_eod_inside_a_chat_or_a_completion_is_text(tmp_path, out):
    [[eod]] = ids(EOD)
    for row, options in [
        ({"text": [U("a"), A(f"b {EOD} c")]}, {"labels": "last"}),
        ({"q": "a", "text": f"b {EOD} c"}, {"prompt_column": "q"}),
    ]:
        job(tmp_path, [row], append_eod=EOD, **options)
        assert (
            read_ids(out)[0].count(eod) == 1 and f"b {EOD} c{EOS}" in learned(out, "smollm2")[0][0]
        )


def pairs(out):
    decode = oracle(folder("smollm2")).decode
    return [[decode(ids, False) for ids in row.values()] for row in read_table(out).to_pylist()]


@pytest.mark.parametrize("file", ["a.jsonl", "a.parquet"])
@pytest.mark.parametrize(
    ("prompt", "before"),
    [("When?", []), ([U("When?")], []), ("When?", [U("When?")]), (json.dumps([U("When?")]), [])],
    ids=["text", "a chat", "repeated", "JSON text"],
)
def test_a_pair_of_chats_uses_its_prompt_column_once(tmp_path, out, file, prompt, before):
    row = {
        "system": "s",
        "prompt": prompt,
        "text": [*before, A("Six")],
        "worse": [*before, A("Ten")],
    }
    job(tmp_path, [row], file=file, rejected_column="worse", pairs="split")
    asked = f"<|im_start|>system\ns{EOS}\n<|im_start|>user\nWhen?{EOS}\n<|im_start|>assistant\n"
    assert pairs(out) == [[asked, f"Six{EOS}\n", f"Ten{EOS}\n"]]


def test_a_prompt_column_that_names_one_turn_of_the_answers_adds_nothing(tmp_path, out):
    before = [S("s"), U("Hi"), A("Yes?"), U("When?")]
    row = {"text": [*before, A("Six")], "worse": [*before, A("Ten")]}
    job(
        tmp_path,
        [row, row | {"prompt": "Hi"}, row | {"prompt": "When?"}],
        rejected_column="worse",
        pairs="split",
    )
    assert [answers for _, *answers in pairs(out)] == [[f"Six{EOS}\n", f"Ten{EOS}\n"]] * 3
    assert len({prompt for prompt, *_ in pairs(out)}) == 1


@pytest.mark.parametrize("before", ["", "Tide:"])
def test_a_pair_of_texts_uses_its_prompt_column_once_and_ends_each_answer(tmp_path, out, before):
    row = {"prompt": "Tide:", "text": before + " low", "worse": before + " high" + EOS}
    job(tmp_path, [row], rejected_column="worse", pairs="split")
    assert pairs(out) == [["Tide:", " low" + EOS, " high" + EOS]]


def test_a_pair_that_is_left_without_an_answer_is_dropped_and_counted(tmp_path, out):
    rows = [
        {"prompt": "a", "text": " b", "worse": " c"},
        {"prompt": "a", "text": "", "worse": " c"},
        {"prompt": "tide " * 99, "text": " b", "worse": " c"},
        {"prompt": "a", "text": [A("b")], "worse": [A("")]},
        {"prompt": "tide " * 99, "text": [A("b")], "worse": [A("c")]},
    ]
    summary = job(tmp_path, rows, rejected_column="worse", pairs="split", max_length=60)
    assert pairs(out) == [["a", " b" + EOS, " c" + EOS]] and summary["unlearned"] == 4
