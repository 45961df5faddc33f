"""Requests as OpenAI's clients send them. `benchmarks.parity` compares more with vLLM."""

import json

import pytest

import raytok
from raytok import InputError
from raytok.chat.drops import DROPS
from tests.assets import expected, folder, loaded, openai_cases
from tests.chat.test_chat import user, with_templates

DUMP = "{{ messages | tojson }}"
DUMP_PARTS = (
    "[{% for m in messages %}{% if m.content is string %}{{ m | tojson }}{% else %}"
    '{"role": {{ m.role | tojson }}, "content": [{% for part in m.content %}{ '
    "{% for key in ('type', 'text', 'mood') if key in part %}"
    '"{{ key }}": {{ part[key] | tojson }}{{ "," if not loop.last }}{% endfor %}'
    '}{{ "," if not loop.last }}{% endfor %}]}{% endif %}{% endfor %}]'
)
"""It writes each part by itself, because a template that prints a whole list gets text."""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return with_templates(tmp_path_factory.mktemp("openai"), model_max_length=6)


@pytest.fixture(scope="module")
def tokenizer(source):
    return raytok.Tokenizer.load(source)


@pytest.fixture
def given(tokenizer):
    """What a template is given."""

    def dump(template=DUMP, **body):
        body = {"messages": user("a"), "chat_template": template} | body
        return json.loads(
            tokenizer.decode(tokenizer.encode_openai(body, trust_chat_template=True, drop=DROPS))
        )

    return dump


def text(content):
    return {"type": "text", "text": content}


@pytest.mark.slow
def test_the_shared_requests_get_the_ids_that_vllm_gave():
    cases = openai_cases()
    ours = {
        case["kind"]: loaded(case["tokenizer"]).encode_openai(
            case["body"], trust_chat_template=True, drop=DROPS
        )
        for case in cases
    }
    assert ours == {case["kind"]: case["expected"] for case in cases} and len(ours) >= 10


@pytest.mark.parametrize(
    ("content", "as_text", "as_parts"),
    [
        ("a", "a", [text("a")]),
        (None, "", []),
        (["a", text(""), text("b")], "a\nb", [text("a"), text(""), text("b")]),
        ([{"type": "refusal", "refusal": "no"}], "no", [text("no")]),
        ([{"type": "thinking", "thinking": "hm"}], "hm", [text("hm")]),
        ([{"mood": 1, "text": "a", "type": "text"}], "a", [text("a") | {"mood": 1}]),
    ],
)
def test_content_is_text_unless_the_template_loops_over_it(given, content, as_text, as_parts):
    assert given(messages=user(content)) == user(as_text)
    assert given(DUMP_PARTS, messages=user(content)) == user(as_parts)


def test_a_tools_result_is_always_text(given):
    result = {"role": "tool", "content": [text("a"), text("b")], "tool_call_id": "c", "other": 1}
    wanted = [{"role": "tool", "content": "a\nb", "tool_call_id": "c"}]
    assert given(messages=[result]) == given(DUMP_PARTS, messages=[result]) == wanted


@pytest.mark.parametrize(
    ("arguments", "parsed"),
    [
        *((broken, {}) for broken in ("", "null", "[1]", '{"port": "Hu', None)),
        ('{"n": 123456789012345678901234567890}', {"n": 123456789012345678901234567890}),
    ],
)
def test_a_tool_calls_arguments_are_an_object(given, arguments, parsed):
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": arguments}}
    [message] = given(messages=[{"role": "assistant", "tool_calls": [call]}])
    assert message["tool_calls"][0]["function"] == {"name": "f", "arguments": parsed}


def test_a_developer_is_the_system_unless_the_template_knows_the_role(given):
    developer = {"role": "developer", "content": "b"}
    messages = [{"role": "system", "content": "a"}, *user("c"), developer]
    assert given(messages=messages) == [{"role": "system", "content": "a\n\nb"}, *user("c")]
    assert given("{# 'developer' #}" + DUMP, messages=messages) == messages


def test_a_tools_keys_come_in_one_order_and_with_nulls(given):
    [tool] = given("{{ tools | tojson }}", tools=[{"function": {"extra": 1, "name": "f"}}])
    assert json.dumps(tool) == json.dumps(
        {"type": "function", "function": {"name": "f", "description": None, "parameters": None}}
    )


def test_the_reasoning_effort_turns_thinking_on_unless_a_keyword_says_otherwise(given):
    template = "{{ [reasoning_effort, enable_thinking] | tojson }}"
    assert given(template, reasoning_effort="none") == ["none", False]
    assert given(template, reasoning_effort="low") == ["low", True]
    keywords = {"enable_thinking": False}
    assert given(template, reasoning_effort="low", chat_template_kwargs=keywords) == ["low", False]


def test_a_completion_is_truncated_from_the_left_and_keeps_its_special_tokens():
    prompt, tokenizer = "High water is at six today", loaded("roberta")
    [ids] = expected(folder("roberta"), [prompt])
    body = {"prompt": prompt, "truncate_prompt_tokens": 4}
    assert tokenizer.encode_openai({"prompt": [prompt]}) == ids
    assert tokenizer.encode_openai({"prompt": ids}) == ids
    assert tokenizer.encode_openai(body) == [ids[0], *ids[-3:]]
    assert tokenizer.encode_openai(body | {"truncation_side": "right"}) == ids[:4]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ([], "body: Expected `object`"),
        ({}, 'either "prompt" or "messages"'),
        ({"prompt": ["a", "b"]}, "has 2 prompts"),
        ({"prompt": "a", "add_special_tokens": "yes"}, "add_special_tokens"),
        ({"messages": user([{"type": "image_url"}]), "chat_template": DUMP}, "must be text"),
        ({"messages": user("a\ud800"), "chat_template": DUMP}, r"messages\[0\].content"),
        ({"prompt": "a", "truncation_side": "\ud800"}, "lone surrogate"),
        ({"messages": user("a"), "chat_template_kwargs": {"messages": []}}, "cannot set"),
    ],
)
def test_a_bad_request_is_refused_with_the_cause(tokenizer, body, message):
    with pytest.raises(InputError, match=message):
        tokenizer.encode_openai(body, trust_chat_template=True)
