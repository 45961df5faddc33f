"""A message means the same in every accepted form, from every entry point."""

import json

import pytest

import raytok
from raytok import DatasetError, InputError
from tests.assets import expected, folder, loaded, renderer, trl_templates
from tests.jobs import A, S, U, call, job, learned, read_ids

pytestmark = pytest.mark.slow

PIER = "Where is the pier?"
FIND = {"name": "tide", "arguments": {"place": "pier"}}
CALL = call(FIND["arguments"])
RESULT = {"role": "tool", "content": "North."}


def trl(name):
    return (trl_templates() / f"{name}.jinja").read_text()


def by_transformers(chat, name="qwen3", **options):
    options = {"add_generation_prompt": chat[-1]["role"] != "assistant"} | options
    text = renderer(name).apply_chat_template(chat, tokenize=False, **options)
    return expected(folder(name), [text], False)[0]


@pytest.fixture(params=["chat", "request", "row"])
def encode(request, tmp_path, out):
    def encode(chat):
        if request.param == "chat":
            return loaded("qwen3").encode_chat(chat)
        if request.param == "request":
            is_prompted = "Done." not in json.dumps(chat[-1])
            body = {"messages": chat, "add_generation_prompt": is_prompted}
            return loaded("qwen3").encode_openai(body)
        job(tmp_path, [{"messages": chat}], "qwen3", column="messages")
        return read_ids(out)[0]

    return encode


@pytest.mark.parametrize(
    "message",
    [
        U([{"type": "text", "value": PIER}]),
        U([{"type": "input_text", "text": PIER, "image": None}]),
        {"from": "human", "value": PIER},
        {"Role": " USER", "Content": PIER},
        U(PIER, constraints=["short"], text=PIER),
        U(PIER, country="Chile", hashed_ip="9f", header={"user-agent": "Tide 1.0"}, toxic=False),
    ],
    ids=str,
)
def test_a_users_message_is_read_in_any_form_and_with_any_notes(encode, message):
    assert encode([message]) == by_transformers([U(PIER)])


def test_an_answer_from_openais_client_and_an_empty_turn_with_notes_pass(encode):
    nulls = dict.fromkeys(["refusal", "audio", "function_call", "tool_calls"])
    answer = A("Done.", annotations=[], content_filter_results={"hate": {"severity": "safe"}})
    chat = [U("", country="Chile", language="Nolang"), answer | nulls]
    assert encode(chat) == by_transformers([U(""), A("Done.")])


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ({"role": "user", "text": PIER}, r"leaves out messages\[0\].text"),
        (U("", said=PIER), r"leaves out messages\[0\].said"),
        (U("Hi", extra=[{"type": "text", "text": PIER}]), r"leaves out messages\[0\].extra"),
        (U([{"type": "text", "said": PIER}]), r"leaves out messages\[0\].content\[0\].said"),
        (U([{"type": "text", "text": [PIER]}]), r"leaves out .*content\[0\].text|must be text"),
        (U("Hi", analysis=PIER), r"leaves out messages\[0\].analysis"),
        (A(None, refusal="No.", said=PIER), r"leaves out messages\[0\].refusal"),
        ({"role": "user"}, r"messages\[0\] has no content"),
        (U(None, id="m1"), r"messages\[0\] has no content"),
        (A(None, function_calls='find(place="pier")'), r"leaves out messages\[0\].function_calls"),
        (A("", tool_calls=[call('{"city": "Par')]), "cannot be read as JSON"),
    ],
    ids=str,
)
def test_text_that_would_not_reach_the_ids_is_refused(encode, message, cause):
    with pytest.raises((InputError, DatasetError), match=cause):
        encode([message, U("Well?")])


@pytest.mark.parametrize("content", [642, {"metres": 4.2}])
def test_content_that_is_data_is_not_passed_over(content):
    template = "{% for m in messages %}{{ m.content if m.content is string }}{% endfor %}"
    with pytest.raises(InputError, match=r"messages\[1\].content, which is not text"):
        loaded("qwen3").encode_chat(
            [U(PIER), RESULT | {"content": content}], chat_template=template
        )


def test_an_unusual_key_passes_where_the_template_writes_it():
    chat = [U(PIER), A(None, function_calls='find(place="pier")')]
    options = {"chat_template": trl("olmo3_instruct")}
    assert loaded("qwen3").encode_chat(chat, **options) == by_transformers(chat, **options)


@pytest.mark.parametrize(
    "turns",
    [
        [A("I will look.", tool_calls=[call(json.dumps(FIND["arguments"]))]), RESULT],
        [
            {"from": "gpt", "value": "I will look."},
            {"from": "function_call", "value": json.dumps(FIND)},
            {"from": "observation", "value": "North."},
        ],
        [
            A("I will look."),
            {"role": "tool_call", "content": json.dumps(FIND)},
            {"role": "tool_response", "content": "North."},
        ],
    ],
)
def test_a_call_is_in_one_turn_with_the_text_before_it(encode, turns):
    meant = [U(PIER), A("I will look.", tool_calls=[CALL]), RESULT, A("Done.")]
    assert encode([U(PIER), *turns, A("Done.")]) == by_transformers(meant)


def test_a_part_of_thinking_is_reasoning(tmp_path, out):
    parts = [{"type": "thinking", "thinking": "I recall."}, {"type": "text", "text": "North."}]
    wanted = by_transformers([U(PIER), A("North.", reasoning_content="I recall.")])
    assert loaded("qwen3").encode_chat([U(PIER), A(parts)]) == wanted
    job(tmp_path, [{"text": [U(PIER), A(parts)]}], "qwen3", labels="assistant")
    assert read_ids(out) == [wanted]


def test_a_part_that_is_marked_as_not_learned_makes_a_bad_row(tmp_path, out):
    def row(flag):
        parts = [{"type": "text", "text": "Hm.", "train": flag}, {"type": "text", "text": "North."}]
        return {"text": [U("Pier?", constraints=["short"]), A(parts)]}

    with pytest.raises(DatasetError, match=r"content\[0\] is marked as not learned"):
        job(tmp_path, [row(False)], "llama3", labels="assistant")
    job(tmp_path, [row(True)], "llama3", labels="assistant")
    assert learned(out, "llama3") == [["Hm.\nNorth.<|eot_id|>"]]


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "gptoss", "glm4moe", "lfm2_v2"])
def test_arguments_in_json_text_and_results_in_parts_are_written_as_the_plain_forms_are(name):
    options = {"chat_template": trl(name), "drop": ["tools"]}
    result = RESULT | {"content": [{"type": "text", "text": "North."}]}
    given = [U(PIER), A("", tool_calls=[call('{"place":"pier"}')]), result]
    wanted = by_transformers([U(PIER), A("", tool_calls=[CALL]), RESULT], chat_template=trl(name))
    assert loaded("qwen3").encode_chat(given, **options) == wanted
    assert loaded("qwen3").rollout(given, **options).ids == wanted


def test_a_template_that_can_write_only_text_gets_the_arguments_as_they_were_given():
    chat = [U(PIER), A(None, tool_calls=[call('{"place":"pier"}')]), RESULT]
    assert 'tide\n```json\n{"place":"pier"}\n```' in loaded("deepseek_v3").render_chat(chat)


@pytest.mark.parametrize("name", ["llama3_1", "gptoss", "qwen2_5"])
def test_an_image_in_a_tools_result_is_not_written_out_as_base64(name):
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "QUJD" * 9}}
    chat = [U(PIER), A("", tool_calls=[CALL]), RESULT | {"content": [picture]}]
    with pytest.raises(InputError, match=r"messages\[2\].content\[0\], which is not text"):
        loaded("qwen3").encode_chat(chat, chat_template=trl(name))
    assert "QUJD" not in loaded("qwen3").render_chat(chat, chat_template=trl(name), drop="messages")


def two_calls():
    calls = [call({}, name) | {"id": f"{name}12345"} for name in ("tide", "wind")]
    results = [{"role": "tool", "content": f"Of {c['id']}", "tool_call_id": c["id"]} for c in calls]
    return A("", tool_calls=calls), results


def test_results_are_put_in_the_order_of_their_calls(encode):
    answer, results = two_calls()
    wanted = by_transformers([U(PIER), answer, *results])
    assert encode([U(PIER), answer, *results[::-1]]) == wanted


def test_results_stay_as_they_came_where_the_template_writes_their_ids():
    answer, results = two_calls()
    template = (
        "{% for m in messages %}{{ m.tool_call_id }}: {{ m.content }}"
        "{{ m.tool_calls | tojson if m.tool_calls }}{% endfor %}"
    )
    chat, options = [U(PIER), answer, *results[::-1]], {"chat_template": template}
    assert loaded("qwen3").encode_chat(chat, **options) == by_transformers(chat, **options)


def test_a_rollout_orders_results_and_never_gives_one_another_tools_name():
    answer, results = two_calls()
    branches = []
    for given in results, results[::-1]:
        rollout = loaded("qwen3").rollout([U(PIER)])
        rollout.add_sampled([7, *rollout.stop_ids], answer)
        rollout.add_messages(given)
        branches.append(loaded("qwen3").decode(rollout.ids))
    assert branches[0] == branches[1] and branches[0].index("tide1") < branches[0].index("wind1")

    rollout = loaded("gptoss").rollout([U(PIER)], chat_template=trl("gptoss"))
    rollout.add_sampled([7])
    with pytest.raises(InputError, match=r"the name of messages\[1\], which it writes as 'tide'"):
        rollout.add_messages([RESULT | {"name": name} for name in ("tide", "wind")])


def test_a_generation_prompt_follows_unless_the_last_message_is_an_answer(tmp_path, out):
    chats = [S("Hi"), U(PIER)], [U(PIER), A("North.")]
    wanted = list(map(by_transformers, chats))
    assert list(map(loaded("qwen3").encode_chat, chats)) == wanted
    rows = [{"text": chat} for chat in chats]
    flipped = [
        {"text": chat, "chat_template_kwargs": {"add_generation_prompt": flag}}
        for chat, flag in zip(chats, (False, True), strict=True)
    ]
    job(tmp_path, rows + flipped, "qwen3")
    assert read_ids(out) == [
        *wanted,
        by_transformers(chats[0], add_generation_prompt=False),
        by_transformers(chats[1], add_generation_prompt=True),
    ]


def test_a_template_given_at_loading_serves_every_entry_point(tmp_path):
    (tmp_path / "t.jinja").write_text(trl("deepseekv3"))
    chat = [U(PIER)]
    wanted = by_transformers(chat, "gptoss", chat_template=trl("deepseekv3"))
    for given in tmp_path / "t.jinja", trl("deepseekv3"):
        tokenizer = raytok.Tokenizer.load(folder("gptoss"), "cpu", chat_template=given)
        assert tokenizer.encode_chat(chat) == tokenizer.rollout(chat).ids == wanted
        assert tokenizer.encode_openai({"messages": chat}) == wanted
    with pytest.raises(raytok.SettingsError, match="cannot read the chat_template"):
        raytok.Tokenizer.load(folder("gpt2"), chat_template="nowhere.jinja")
