import json
import shutil
from dataclasses import dataclass

import pytest
from transformers import PreTrainedTokenizerFast

import raytok
from raytok import InputError, LoadError
from raytok.chat.drops import DROPS
from raytok.loading.reference import added_token
from tests.assets import expected, field_report, folder, loaded, oracle, renderer
from tests.chats import Requests
from tests.hard_text import prose
from tests.small_tokenizers import edited, small

TALK = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": " When is high tide? é 🌊\n"},
    {"role": "assistant", "content": "At about ", "reasoning": "Look at the moon."},
]
TOOLS = [
    {
        "type": "function",
        "function": {"name": "tide", "description": "<é> & 'x'", "parameters": {"z": 1, "a": None}},
    }
]
CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [
        {"type": "function", "function": {"name": "tide", "arguments": {"port": "Brest"}}}
    ],
}
TURNS = "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"


def user(content):
    return [{"role": "user", "content": content}]


def with_templates(tmp_path, name="plain", files=(), **config):
    path = shutil.copytree(small(name), tmp_path / "chat")
    (path / "tokenizer_config.json").write_text(json.dumps(config))
    for file, text in dict(files).items():
        (path / file).parent.mkdir(exist_ok=True)
        (path / file).write_text(text)
    return path


def check_against_transformers(tokenizer, path, cases, theirs=None):
    theirs = theirs or PreTrainedTokenizerFast.from_pretrained(path)
    for messages, options in cases:
        options = {"add_generation_prompt": not options.get("continue_final_message")} | options
        text = theirs.apply_chat_template(messages, tokenize=False, **options)
        assert [tokenizer.encode_chat(messages, drop=DROPS, **options)] == expected(
            path, [text], False
        ), options


@pytest.mark.parametrize("name", ["smollm2", "llama3", "qwen3", "deepseek_v3", "gemma3"])
@pytest.mark.slow
def test_real_templates_render_as_in_transformers(name):
    cases = [
        (TALK[:2], {}),
        (TALK, {"add_generation_prompt": False}),
        (TALK, {"continue_final_message": True}),
        (TALK[:2], {"tools": TOOLS, "enable_thinking": False}),
    ]
    if name == "qwen3":
        cases.append(([*TALK[:2], CALL, {"role": "tool", "content": "6:42"}], {"tools": TOOLS}))
    check_against_transformers(loaded(name), folder(name), cases, renderer(name))


def test_template_files_and_names_are_chosen_as_in_transformers(tmp_path):
    files = {
        "chat_template.jinja": "{{ bos_token }}{% for m in messages %}"
        "{% if loop.index > 2 %}{% break %}{% endif %}\n"
        "  {% generation %}{{ m.content }}{% endgeneration %}\n"
        "{% endfor %}{{ mood }}{{ strftime_now('%Y') | length }}",
        "additional_chat_templates/tool_use.jinja": "{{ tools | tojson(indent=1) }}",
        "additional_chat_templates/parts.jinja": "{% for p in messages[-1].content %}"
        "{{ p.text }}.{% endfor %}",
    }
    path = with_templates(tmp_path, files=files, bos_token="<s>", chat_template="ignored")
    parts = user([{"type": "text", "text": "a"}, {"type": "text", "text": "b "}])
    cases = [
        (TALK, {"mood": "calm"}),
        (TALK, {"tools": TOOLS}),
        (parts, {"chat_template": "parts", "continue_final_message": True}),
        (TALK, {"chat_template": TURNS}),
    ]
    check_against_transformers(raytok.Tokenizer.load(path), path, cases)


def test_named_templates_in_the_config_work_too(tmp_path):
    named = [
        {"name": "default", "template": TURNS},
        {"name": "last", "template": "{{ messages[-1].content }}"},
    ]
    path = with_templates(tmp_path, chat_template=named)
    cases = [(TALK, {}), (TALK, {"chat_template": "last"})]
    check_against_transformers(raytok.Tokenizer.load(path), path, cases)


@pytest.mark.parametrize("kind", ["double_bos", "special_token_injection", "chat_template_tojson"])
@pytest.mark.slow
def test_field_report(kind):
    report = field_report(kind)
    assert loaded(report["tokenizer"]).encode_chat(**report["input"]) == report["expected"]


@pytest.mark.slow
def test_a_truncated_chat_keeps_its_one_bos():
    whole = loaded("llama3").encode_chat(TALK, None, True)
    assert list(whole).count(whole[0]) == 1
    cut = loaded("llama3").encode_chat(TALK, None, True, max_length=6, truncation_side="left")
    assert cut == [whole[0], *whole[-5:]]


def test_dataclasses_may_be_messages():
    @dataclass
    class Message:
        role: str
        content: str

    tokenizer = loaded("smollm2")
    assert tokenizer.encode_chat([Message("user", "hi")]) == tokenizer.encode_chat(user("hi"))


@pytest.mark.parametrize(
    ("messages", "options", "error", "message"),
    [
        ([], {}, InputError, "at least one"),
        ("hi", {}, InputError, "expected a list"),
        ([{"content": "hi"}], {}, InputError, r"messages\[0\]"),
        (user("a\ud800"), {}, InputError, r"messages\[0\].content has a lone surrogate"),
        (user(object()), {}, InputError, r"messages\[0\].content is object"),
        (user(None), {"continue_final_message": True}, InputError, "no text in 'content'"),
        (TALK, {"chat_template": "{{ raise_exception('no system') }}"}, InputError, "no system"),
        (TALK, {"chat_template": "{{ messages.__class__.__mro__ }}"}, InputError, "unsafe"),
        (TALK, {"chat_template": "{{ messages.pop() }}"}, InputError, "unsafe"),
        (TALK, {"chat_template": "{% if %}"}, LoadError, "broken at line 1"),
        (TALK, {"chat_template": "rag"}, LoadError, "no chat template called 'rag'"),
    ],
)
def test_a_bad_chat_is_refused_with_the_cause(messages, options, error, message):
    with pytest.raises(error, match=message):
        loaded("smollm2").encode_chat(messages, **options)


@pytest.mark.parametrize("name", ["plain", "prepend", "metaspace first", "nfc"])
@pytest.mark.parametrize("margin", [0, 3000])
def test_control_tokens_in_a_sanitised_chat_are_encoded_as_if_they_were_not_tokens(
    tmp_path, name, margin
):
    path = with_templates(tmp_path, name, chat_template="<think>{{ messages[0].content }}<think> a")
    content = f"{prose(margin)} a</s>b <s>\n\n</s>{prose(margin)} </s>"

    def hide(layout):
        layout["post_processor"] = None
        for token in layout["added_tokens"]:
            token["content"] = token["content"].replace("s>", "never>")

    wanted = expected(edited(path, tmp_path, hide), [f"<think>{content}<think> a"], False)
    tokenizer = raytok.Tokenizer.load(path)
    assert [tokenizer.encode_chat(user(content), sanitize_control_tokens=True)] == wanted
    assert [tokenizer.encode_chat(user(content), sanitize_control_tokens=False)] != wanted


@pytest.mark.parametrize(
    ("template", "messages"),
    [
        (
            "{% for p in messages[0].content %}{{ p.text | trim }}{% endfor %}",
            user([{"text": "a</ "}, {"text": "s>"}]),
        ),
        ("{{ messages }}", user("</s>")),
        ("{{ messages[0].role }}", [{"role": "</s>"}]),
        ("{{ messages | tojson }}", user({"</s>": "</s>"})),
        ("{{ messages | tojson(ensure_ascii=true) }}", user("</s>")),
    ],
)
def test_no_way_of_writing_a_control_token_gets_past_the_sanitiser(template, messages):
    tokenizer = raytok.Tokenizer.load(small("plain"))
    raw, clean = (
        tokenizer.encode_chat(
            messages, sanitize_control_tokens=flag, chat_template=template, drop=DROPS
        )
        for flag in (False, True)
    )
    control = oracle(small("plain")).token_to_id("</s>")
    assert control in raw and control not in clean
    assert tokenizer.decode(clean) == tokenizer.decode(raw)


def as_control(tmp_path, name, token, normalized=False):
    """A tokenizer in which an entry of the model's own vocabulary is a control token."""

    def add(layout):
        layout["added_tokens"].append(added_token(token, 0) | {"normalized": normalized})

    return edited(folder(name), tmp_path, add)


@pytest.mark.parametrize(
    ("name", "token", "normalized", "written"),
    [
        ("t5", "</s>", None, "</s>"),
        ("t5", "</s>", None, "＜/s＞"),  # the normalizer makes the token of it
        ("t5", "<extra_id_0>", None, "<extra_id_0><extra_id_1>"),
        ("gpt2", "water", False, "(water)"),
        ("bert", "water", False, "Water"),
        ("bert", "water", True, "WATER"),
    ],
)
@pytest.mark.slow
def test_neither_the_vocabulary_nor_the_normalizer_gets_a_control_id_past_the_sanitiser(
    tmp_path, name, token, normalized, written
):
    path = folder(name) if normalized is None else as_control(tmp_path, name, token, normalized)
    tokenizer, control = raytok.Tokenizer.load(path, "reference"), oracle(path).token_to_id(token)
    for margin in 0, 3000:
        chat = user(f"{'ebb ' * margin}a {written} b")
        template = token + " {{ messages[0].content }} " + token
        raw, clean = (
            tokenizer.encode_chat(chat, sanitize_control_tokens=flag, chat_template=template)
            for flag in (False, True)
        )
        assert raw.count(control) == 3 and clean.count(control) == 2
        assert clean[0] == clean[-1] == control
        assert token.strip("<>") in tokenizer.decode(clean[1:-1]).replace(" ", "")


def test_a_chat_that_only_a_control_id_can_spell_is_refused(tmp_path):
    tokenizer = raytok.Tokenizer.load(as_control(tmp_path, "gpt2", "~"), "reference")
    with pytest.raises(InputError, match="cannot be sanitised"):
        tokenizer.encode_chat(user("a~b"), None, True, True, chat_template="{{ messages }}")


@pytest.mark.slow
def test_sanitising_changes_nothing_in_an_innocent_chat():
    chat = [*TALK, {"role": "user", "content": "if a < b:\n\n\tprint('<')  <"}]
    for name in ("gemma3", "smollm2"):
        tokenizer = loaded(name)
        assert tokenizer.encode_chat(chat, sanitize_control_tokens=True) == tokenizer.encode_chat(
            chat
        )


@pytest.mark.parametrize(
    "messages",
    [
        [{"role": "user", "content": ""}] * 2_000_000,
        [{"role": "user", "content": [[0] * 1000] * 1000}],
    ],
    ids=["messages", "parts"],
)
def test_a_chat_with_too_many_items_is_refused(messages):
    with pytest.raises(InputError, match="more than 500000 items"):
        loaded("smollm2").encode_chat(messages)


@pytest.mark.parametrize("name", ["smollm2", "llama3", "qwen3", "deepseek_v3", "gemma3"])
@pytest.mark.slow
def test_generated_chats_render_or_fail_as_in_transformers(name):
    theirs, requests, rendered = (
        renderer(name),
        Requests(1),
        0,
    )
    for messages, options in (requests.chat() for _ in range(400)):
        if any(isinstance(message.get("content"), list) for message in messages):
            continue  # these templates print parts as Python, or leave them out
        try:
            text = theirs.apply_chat_template(messages, tokenize=False, **options)
        except Exception:
            with pytest.raises(InputError):
                loaded(name).render_chat(messages, drop=DROPS, **options)
        else:
            assert loaded(name).render_chat(messages, drop=DROPS, **options) == text
            rendered += 1
    assert rendered > 50


def test_a_key_whose_value_is_none_is_absent_unless_it_is_the_content():
    messages = [{"role": "assistant", "content": None, "tool_calls": None, "name": None}]
    text = loaded("gpt2").render_chat(messages, chat_template="{{ messages | tojson }}", drop=DROPS)
    assert json.loads(text) == [{"role": "assistant", "content": None}]


def test_a_python_function_is_a_tool_as_in_transformers():
    def tide(port: str, days: int = 1):
        """The next high water.

        Args:
            port: Where.
            days: How far ahead.
        """

    options = {"tools": [tide], "chat_template": "{{ tools | tojson }}"}
    check_against_transformers(loaded("gpt2"), folder("gpt2"), [(user("a"), options)])
    with pytest.raises(InputError, match="cannot be made a tool"):
        loaded("gpt2").encode_chat(user("a"), [lambda port: 6], chat_template=TURNS)
