"""A request is refused if its template would ignore or mangle some of it."""

import json
from functools import partial

import pytest

import raytok
from raytok import InputError, SettingsError
from raytok.chat.template import Template
from tests.assets import expected, folder, loaded, renderer, trl_templates
from tests.chat.test_chat import with_templates
from tests.jobs import A, S, U, call

pytestmark = pytest.mark.slow

TOOLS = [{"type": "function", "function": {"name": "tide", "description": "High water"}}]
RESULT = {"role": "tool", "content": "6:42"}
PARALLEL = [U("?"), A("", tool_calls=[call({"a": "b"}), call({"c": "d"}, "moon")]), RESULT]
PICTURE = U([{"type": "text", "text": "What?"}, {"type": "image_url", "image_url": {"url": "x"}}])


def wanted(name, chat, **options):
    options = {"add_generation_prompt": True} | options
    text = renderer(name).apply_chat_template(chat, tokenize=False, **options)
    return expected(folder(name), [text], False)[0]


@pytest.mark.parametrize(
    ("name", "chat", "options", "kind"),
    [
        ("qwen3", [{"role": "customer", "content": "hi"}], {}, "messages"),
        ("qwen3", [U("?")], {"documents": [{"title": "a", "text": "b"}]}, "messages"),
        ("qwen3", [U("?"), A("", function_calls="tide()"), U("?")], {}, "tools"),
        ("gemma3", [U("?")], {"tools": TOOLS}, "tools"),
        ("gemma3", [PICTURE], {}, "messages"),
        (
            "llama3",
            [U("?"), A("Six", reasoning="Moon")],
            {"add_generation_prompt": False},
            "reasoning",
        ),
    ],
)
def test_what_a_template_leaves_out_is_refused_unless_it_is_dropped_by_name(
    name, chat, options, kind
):
    for method in [loaded(name).encode_chat, loaded(name).render_chat] * 2:
        with pytest.raises(InputError, match=rf"leaves out .*drop=\['{kind}'\]"):
            method(chat, **options)
    assert loaded(name).encode_chat(chat, drop=[kind], **options) == wanted(name, chat, **options)


@pytest.mark.parametrize("name", ["llama3", "qwen3", "smollm2", "gemma3"])
def test_parts_of_text_are_that_text_whatever_the_template_makes_of_lists(name):
    parts = [U([{"type": "text", "text": "What?"}])]
    assert loaded(name).encode_chat(parts) == wanted(name, [U("What?")])
    with pytest.raises(InputError, match="not text"):
        loaded(name).encode_chat([PICTURE])
    assert loaded(name).encode_chat([PICTURE], drop="messages") == wanted(name, [U("What?")])


def test_a_second_call_is_not_left_out():
    template = (trl_templates() / "gptoss.jinja").read_text()
    with pytest.raises(InputError, match=r"leaves out messages\[1\].tool_calls\[1\]"):
        loaded("smollm2").encode_chat(PARALLEL, chat_template=template)


def test_an_empty_answer_can_be_continued_where_a_template_refuses_empty_ones():
    template = "{% for m in messages %}{{ m.content or raise_exception('empty') }}|{% endfor %}"
    options = {"chat_template": template, "continue_final_message": True}
    assert loaded("smollm2").render_chat([U("a"), A("")], **options) == "a|"


def test_a_shape_is_checked_once_even_as_a_long_chat_grows(monkeypatch):
    chat, renders, honest = [S("s"), U("a"), *[A("b"), U("c")] * 20], [], Template.render
    loaded("smollm2").encode_chat(chat)
    monkeypatch.setattr(Template, "render", lambda *given: renders.append(1) or honest(*given))
    loaded("smollm2").encode_chat([*chat, A("d"), U("e")])
    assert len(renders) == 1


def test_a_message_deep_in_a_long_chat_is_missed_too():
    chat = [U("a"), A("b")] * 30 + [U("c")]
    loaded("qwen3").encode_chat(chat)
    with pytest.raises(InputError, match=r"messages\[31\], whose role is 'Answer'"):
        loaded("qwen3").encode_chat([*chat[:31], chat[31] | {"role": "Answer"}, *chat[32:]])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tokenize": False, "return_assistant_tokens_mask": True}, "reads tokenize"),
        ({"return_assistant_tokens_mask": True}, "give labels"),
        ({"return_tensors": "pt"}, "DLPack"),
        ({"truncation": True}, "max_length"),
        ({"add_special_tokens": True}, "only the template"),
        ({"sanitise_control_tokens": True}, "did you mean sanitize_control_tokens"),
        ({"max_lenght": 1}, "did you mean max_length"),
    ],
)
def test_a_keyword_that_would_be_ignored_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        loaded("smollm2").encode_chat([U("a")], **options)


def test_a_keyword_that_asks_for_nothing_or_is_for_a_template_passes():
    options = {"tokenize": True, "return_dict": False, "enable_thinking": False, "mood": 1}
    assert loaded("smollm2").encode_chat([U("a")], **options) == wanted("smollm2", [U("a")])
    template = "{{ messages[0].content }}{{ tool }}"
    assert loaded("smollm2").render_chat([U("a")], chat_template=template, tool=1) == "a1"
    with pytest.raises(SettingsError, match="expected some of reasoning, tools, messages"):
        loaded("smollm2").encode_chat([U("a")], drop=["tool"])


@pytest.mark.parametrize("name", ["qwen3", "llama3", "gemma3"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_truncated_chat_keeps_its_generation_prompt(name, side):
    chat = [U("When is high water? " * 9)]
    whole, bare = wanted(name, chat), wanted(name, chat, add_generation_prompt=False)
    ending = whole[len(bare) :]
    cut = loaded(name).encode_chat(chat, max_length=12, truncation_side=side).tolist()
    assert len(cut) == 12 and cut[-len(ending) :] == ending
    assert side == "left" or cut[: -len(ending)] == whole[: 12 - len(ending)]
    body = {"messages": chat, "truncate_prompt_tokens": 12, "truncation_side": side}
    assert loaded(name).encode_openai(body)[-len(ending) :] == ending
    as_vllm = whole[:12] if side == "right" else whole[-12:]
    assert loaded(name).encode_openai(body, drop=["messages"]) == as_vllm
    with pytest.raises(InputError, match="its generation prompt and special tokens take"):
        loaded(name).encode_chat(chat, max_length=2, truncation_side=side)


@pytest.mark.parametrize(
    ("name", "body", "message"),
    [
        ("qwen3", {"sanitise_control_tokens": True}, "did you mean sanitize_control_tokens"),
        ("qwen3", {"chat_template_kwargs": {"enable_thinkng": False}}, "mean enable_thinking"),
        ("qwen3", {"chat_template": "{{ 6*7 }}"}, "only with trust_chat_template=True"),
        ("qwen3", {"functions": [{"name": "tide"}]}, "leaves out functions"),
        ("qwen3", dict.fromkeys(map(str, range(300))), "at most 256 fields"),
        ("qwen3", {"chat_template_kwargs": dict.fromkeys(map(str, range(300)))}, "at most 256"),
        ("qwen3", {"system": "Be terse."}, "leaves out system"),
        ("qwen3", {"messages": [A("a", function_call={"name": "f"})]}, "function_call"),
        ("bert", {"messages": None, "prompt": "who", "text_pair": "me"}, "text_pair"),
        ("gemma3", {"tools": TOOLS}, r"leaves out tools\[0\]"),
        ("gptoss", {}, "with the Harmony format"),
    ],
)
def test_a_request_that_would_be_ignored_in_part_is_refused(name, body, message):
    with pytest.raises(InputError, match=message):
        loaded(name).encode_openai({"messages": [U("a")]} | body)


def test_a_request_may_have_any_sampling_field_and_name_a_template(tmp_path):
    sampling = ["skip_special_tokens", "max_tokens", "prompt_logprobs", "tool_choice", "metadata"]
    body = {"messages": [U("a")], "chat_template": "default"} | dict.fromkeys(sampling, 1)
    path = with_templates(tmp_path, chat_template="{{ messages[0].content }}")
    (path / "config.json").write_text('{"architectures": ["DeepseekV32ForCausalLM"]}')
    tokenizer = raytok.Tokenizer.load(path)
    assert [tokenizer.encode_openai(body)] == expected(path, ["a"], False)
    with pytest.raises(InputError, match="its own mode for DeepseekV32"):
        tokenizer.encode_openai(body | {"chat_template": None})


@pytest.mark.parametrize("kind", [tuple, list])
def test_several_strings_are_not_glued_together(kind):
    with pytest.raises(InputError, match=f"{kind.__name__} of strings.*encode_batch"):
        loaded("gpt2").encode(kind(["High", "water"]))


def test_a_mixed_prompt_gets_no_second_bos():
    text = loaded("llama3").render_chat([U("a")])
    [chat, x] = expected(folder("llama3"), [text, "x"], False)
    assert loaded("llama3").encode([text, [7, 8], "x"]) == [*chat, 7, 8, *x]
    assert [loaded("llama3").encode(text)] == expected(folder("llama3"), [text])


def test_a_verdict_is_remembered_by_the_values_of_the_variables():
    template = (trl_templates() / "deepseekv4_1_flash.jinja").read_text()
    chat = [U("?"), A("Six", reasoning_content="Moon")]
    render = partial(loaded("smollm2").render_chat, chat, chat_template=template)
    for _ in range(2):
        with pytest.raises(InputError, match="leaves out the reasoning"):
            render(thinking_mode="chat")
        assert "Moon" in render(thinking_mode="thinking")


def test_a_chat_with_nothing_to_lose_does_not_vouch_for_one_that_has():
    options = {"chat_template": "{% for m in messages %}{{ m.content }}{% endfor %}"}
    for harmless, harmful in [
        (A("a", reasoning=" "), A("a", reasoning="Moon")),
        (A("a", text="a"), A("a", text="b")),
        (A("a", extra={"k": "v"}), A("a", extra={"text": "v"})),
    ]:
        assert loaded("smollm2").render_chat([harmless], **options) == "a"
        with pytest.raises(InputError, match="leaves out"):
            loaded("smollm2").render_chat([harmful], **options)


INST = "{% for m in messages %}[INST] {{ m.content }} [/INST]{% endfor %}"


def test_a_template_with_no_generation_prompt_keeps_its_ending_when_it_is_cut():
    chat, options = [U("When is high water? " * 9 + "Now")], {"chat_template": INST}
    [whole, ending] = expected(
        folder("llama2"), [f"[INST] {chat[0]['content']} [/INST]", "[/INST]"], False
    )
    wanted = whole[: 12 - len(ending)] + ending
    for is_prompted in None, False:
        cut = loaded("llama2").encode_chat(chat, None, is_prompted, max_length=12, **options)
        assert cut == wanted
    body = {"messages": chat, "truncate_prompt_tokens": 12, "truncation_side": "right"}
    assert loaded("llama2").encode_openai(body | options, trust_chat_template=True) == wanted


def test_a_message_that_is_continued_is_kept_whole_or_the_chat_is_refused():
    chat, options = [U("When is high water? " * 9), A("It is at")], {"continue_final_message": True}
    whole = wanted("llama3", chat, add_generation_prompt=False, **options)
    ending = whole[len(wanted("llama3", chat[:1], add_generation_prompt=False)) :]
    cut = loaded("llama3").encode_chat(chat, max_length=20, **options)
    assert cut == whole[: 20 - len(ending)] + ending
    with pytest.raises(InputError, match="cannot be cut to 5 ids"):
        loaded("llama3").encode_chat(chat, max_length=5, **options)


@pytest.mark.parametrize("architecture", ["Qwen4MoeForConditionalGeneration", "ErgoForCausalLM"])
def test_a_request_for_a_model_that_vllm_renders_by_code_is_refused(tmp_path, architecture):
    path = with_templates(tmp_path, chat_template="{{ messages[0].content }}")
    (path / "config.json").write_text(json.dumps({"architectures": [architecture]}))
    with pytest.raises(InputError, match=f"its own mode for {architecture}"):
        raytok.Tokenizer.load(path).encode_openai({"messages": [U("a")]})


def test_arguments_that_were_cut_off_are_an_empty_object_only_if_that_is_allowed():
    body = {"messages": [U("?"), A("", tool_calls=[call('{"city": "Par')]), RESULT]}
    with pytest.raises(InputError, match=r"cannot be read as JSON.*drop=\['tools'\]"):
        loaded("qwen3").encode_openai(body)
    empty = [U("?"), A("", tool_calls=[call({})]), RESULT]
    assert loaded("qwen3").encode_openai(body, drop=["tools"]) == wanted("qwen3", empty)
