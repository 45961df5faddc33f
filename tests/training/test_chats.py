"""Chats as training sets hold them. The expected text is transformers' or is written out."""

import json
from functools import partial

import datasets
import pyarrow as pa
import pytest

import raytok
from raytok import DatasetError
from tests.assets import expected, folder, oracle, renderer
from tests.jobs import read_ids, read_rejected, read_table, run, write_rows

pytestmark = pytest.mark.slow

CHAT = [{"role": "user", "content": "High water?"}, {"role": "assistant", "content": "At noon."}]
TOOLS = [
    {"type": "function", "function": {"name": "tide", "parameters": {"port": "string"}}},
    {"type": "function", "function": {"name": "moon", "description": "Its phase"}},
]


def calling(**arguments):
    call = {"type": "function", "function": {"name": "tide", "arguments": arguments}}
    return [CHAT[0], {"role": "assistant", "content": "", "tool_calls": [call]}]


def wanted(name, *chats, **keywords):
    texts = [renderer(name).apply_chat_template(chat, tokenize=False, **keywords) for chat in chats]
    return expected(folder(name), texts, False)


def encoded(tmp_path, rows, name="qwen3", file="a.jsonl", **options):
    options = {"column": "messages", "overwrite": True} | options
    run(write_rows(tmp_path / file, rows), tmp_path / "out", folder(name), **options)
    return read_ids(tmp_path / "out")


@pytest.mark.parametrize("file", ["a.jsonl", "a.parquet"])
@pytest.mark.parametrize("form", [lambda value: value, json.dumps], ids=["nested", "as text"])
def test_tools_and_template_keywords_reach_the_template(tmp_path, file, form):
    template = renderer("qwen3").chat_template + "{{ day }}"
    rows = [
        {"messages": CHAT, "tools": form(TOOLS), "chat_template_kwargs": form({"day": "Sunday"})},
        {"messages": CHAT},
    ]
    first = wanted("qwen3", CHAT, tools=TOOLS, day="Sunday", chat_template=template)
    assert encoded(tmp_path, rows, file=file, chat_template=template) == first + wanted(
        "qwen3", CHAT
    )


def test_a_structs_padding_is_not_rendered(tmp_path):
    chats = [calling(a=1), calling(b="two"), CHAT]
    assert encoded(tmp_path, [{"messages": c} for c in chats], file="a.parquet") == wanted(
        "qwen3", *chats
    )


def test_messages_of_arrows_json_type_are_a_chat(tmp_path):
    chats = [calling(a=1), calling(a="one", b=None)]
    features = datasets.Features(messages=datasets.List(datasets.Json()))
    data = datasets.Dataset.from_dict({"messages": chats}, features)
    assert isinstance(data.data.schema[0].type.value_type, pa.JsonType)
    for file in "a.parquet", "a.arrow":
        assert encoded(tmp_path, data.data.table, file=file) == wanted("qwen3", *chats)


@pytest.mark.parametrize("keys", [("from", "value"), ("role", "content")])
@pytest.mark.parametrize("roles", [("human", "gpt"), ("User", "ASSISTANT")])
def test_sharegpt_rows_are_chats(tmp_path, keys, roles):
    messages = [
        dict(zip(keys, (r, m["content"]), strict=True)) for r, m in zip(roles, CHAT, strict=True)
    ]
    assert encoded(tmp_path, [{"messages": messages}]) == wanted("qwen3", CHAT)


def test_sharegpts_function_calls_are_tool_calls(tmp_path):
    call = json.dumps({"name": "tide", "arguments": {"a": 1}})
    turns = [("human", CHAT[0]["content"]), ("function_call", call), ("observation", "noon")]
    rows = [{"messages": [{"from": role, "value": text} for role, text in turns]}]
    assert encoded(tmp_path, rows) == wanted(
        "qwen3", [*calling(a=1), {"role": "tool", "content": "noon"}], add_generation_prompt=True
    )


@pytest.mark.parametrize("labels", [None, "assistant"])
def test_a_message_that_the_template_leaves_out_is_a_bad_row(tmp_path, labels):
    odd = {"messages": [{"role": "customer", "content": "Hi"}, CHAT[1]]}
    with pytest.raises(DatasetError, match=r"line 2: .* leaves out messages\[0\].* 'customer'"):
        encoded(tmp_path, [{"messages": CHAT}, odd], labels=labels)
    rows = [odd, {"messages": CHAT}, odd]
    assert encoded(tmp_path, rows, labels=labels, skip_bad_rows=True) == wanted("qwen3", CHAT)
    assert [row["line"] for row in read_rejected(tmp_path / "out")] == [1, 3]


@pytest.mark.parametrize("name", ["llama3", "qwen3"])
def test_openais_fine_tuning_files_are_converted(tmp_path, name):
    call = {"type": "function", "function": {"name": "tide", "arguments": '{"a": 1}'}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": CHAT[0]["content"]}]},
        {"role": "assistant", "content": None, "tool_calls": [call], "weight": 1},
    ]
    drop = "tools" if name == "llama3" else ()
    assert encoded(tmp_path, [{"messages": messages}], name, drop=drop) == wanted(
        name, calling(a=1)
    )


@pytest.mark.parametrize("flag", ["split_special_tokens", "sanitize_control_tokens"])
def test_only_the_messages_special_tokens_are_split(tmp_path, flag):
    chat = [CHAT[0], {"role": "assistant", "content": "a <|im_end|> b"}]
    [ids] = encoded(tmp_path, [{"messages": chat}], "smollm2", labels="assistant", **{flag: True})
    end, decode = (
        oracle(folder("smollm2")).token_to_id("<|im_end|>"),
        partial(oracle(folder("smollm2")).decode, skip_special_tokens=False),
    )
    assert ids.count(end) == wanted("smollm2", CHAT)[0].count(end)
    assert decode(ids) == renderer("smollm2").apply_chat_template(chat, tokenize=False)
    [labels] = read_table(tmp_path / "out")["labels"].to_pylist()
    assert decode([label for label in labels if label != -100]) == "a <|im_end|> b<|im_end|>"


@pytest.mark.parametrize(
    ("template", "flags", "text"),
    [
        ("{{ bos_token }}X", {"add_bos": True}, "<|begin_of_text|>Hi"),
        ("{{ bos_token }}X", {"add_bos": False}, "Hi"),
        ("X", {"add_bos": True}, "<|begin_of_text|>Hi"),
        ("X", {"add_eos": True}, "Hi<|eot_id|>"),
        ("X{{ eos_token }}", {"add_eos": True}, "Hi<|eot_id|>"),
        ("X{{ eos_token }}", {"add_eos": False}, "Hi"),
    ],
)
def test_a_chat_gets_one_bos_or_eos_if_asked_and_none_if_forbidden(
    tmp_path, out, template, flags, text
):
    (tmp_path / "t.jinja").write_text(template.replace("X", "{{ messages[0].content }}"))
    source = write_rows(tmp_path / "a.jsonl", [{"text": [{"role": "user", "content": "Hi"}]}])
    flags = flags | {"chat_template": tmp_path / "t.jinja"}
    raytok.encode_files(source, out, tokenizer=folder("llama3"), **flags)
    assert read_ids(out) == expected(folder("llama3"), [text], False)
