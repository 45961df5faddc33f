"""Each template here has one habit of real ones. What is learned is written between ⟦ and ⟧."""

import pytest

from raytok import InputError, LoadError
from raytok.chat.template import Template
from raytok.training.chats import TrainingTemplate
from tests.jobs import core_of
from tests.small_tokenizers import small

PROMPT = "{% if add_generation_prompt %}<assistant>\n{% endif %}"
TURN = "<{{ m.role }}>\n{{ m.content }}<end>\n"
USUAL = "<user>\nq1<end>\n<assistant>\n⟦a1<end>⟧\n<user>\nq2<end>\n<assistant>\n⟦a2<end>⟧\n"
CHAT = [
    {"role": role, "content": role.replace("user", "q")[0] + number}
    for number in "12"
    for role in ("user", "assistant")
]
CALL = {"id": "c", "type": "function", "function": {"name": "tide", "arguments": {}}}


def marked(source, chat=CHAT, learned=None):
    template = TrainingTemplate(
        Template.of(core_of(small("plain")).spec, source, False), "the template", {}
    )
    answers = [index for index, message in enumerate(chat) if message["role"] == "assistant"]
    variables = template.variables(template.read(chat), None)
    verdict = template.check(variables, learned or answers, True)
    variables = template.fitted(variables, verdict)
    text, spans = template.labeller.render(variables, verdict.fitted_answers)
    assert text == template.template.render(variables)
    for start, stop in reversed(spans):
        text = f"{text[:start]}⟦{text[start:stop]}⟧{text[stop:]}"
    return text


@pytest.mark.parametrize(
    "loop",
    [
        "{% for m in messages %}TURN{% endfor %}",
        "{% for i in range(messages | length) %}{% set m = messages[i] %}TURN{% endfor %}",
        "{% macro turn(m) %}TURN{% endmacro %}{% for m in messages %}{{ turn(m) }}{% endfor %}",
        "{% for m in messages %}{% set text %}TURN{% endset %}{{ text }}{% endfor %}",
        "{% for m in messages[::-1] %}{% endfor %}{% for m in messages[0:] %}TURN{% endfor %}",
        "{% for m in messages %}<{{ m.role }}>\n{% for p in m.content %}{{ p.text }}{% endfor %}"
        "<end>\n{% endfor %}",
    ],
)
def test_however_a_template_loops_the_answers_are_learned(loop):
    assert marked(source := loop.replace("TURN", TURN) + PROMPT) == USUAL
    assert marked(source, learned=[3]) == USUAL.replace("⟦a1<end>⟧", "a1<end>")


def test_a_header_may_be_written_by_the_message_before():
    source = (
        "{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
        "{% else %} {{ m.content }}</s>{% endif %}{% endfor %}"
    )
    assert (
        marked(source).replace("⟦ ", " ⟦") == "[INST] q1 [/INST] ⟦a1</s>⟧[INST] q2 [/INST] ⟦a2</s>⟧"
    )


def test_what_the_generation_prompt_writes_ahead_is_not_learned():
    source = (
        "{% for m in messages %}<{{ m.role }}>\n{% if m.role == 'assistant' %}<think>\n"
        "{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}<end>\n{% endfor %}"
        "{% if add_generation_prompt %}<assistant>\n<think>\n{% endif %}"
    )
    chat = [CHAT[0], CHAT[1] | {"reasoning": "hm"}]
    assert marked(source, chat).endswith("<assistant>\n<think>\n⟦hm</think>a1<end>⟧\n")


def test_a_tools_result_inside_the_assistants_turn_is_not_learned():
    source = (
        "{% for m in messages if m.role != 'tool' %}<{{ m.role }}>\n{{ m.content }}"
        "{% for c in m.tool_calls %}<call>{{ c.function.name }}</call>"
        "{% for r in messages if r.tool_call_id == c.id %}<result>{{ r.content }}</result>"
        "{% endfor %}{% endfor %}<end>\n{% endfor %}"
    )
    result = {"role": "tool", "tool_call_id": "c", "content": "noon"}
    text = marked(source + PROMPT, [CHAT[0], CHAT[1] | {"tool_calls": [CALL]}, result])
    assert text.endswith("<assistant>\n⟦a1<call>tide</call><result>⟧noon</result>⟦<end>⟧\n")


def test_generation_tags_are_honoured():
    source = (
        "{% for m in messages %}{% if m.role == 'assistant' %}{% generation %}A: {{ m.content }}"
        "{% endgeneration %}.{% else %}{{ m.content }}{% endif %}{% endfor %}"
    )
    assert marked(source) == "q1⟦A: a1⟧.q2⟦A: a2⟧."
    assert marked(source, learned=[3]) == "q1A: a1.q2⟦A: a2⟧."


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages | map(attribute='content') | join }}",
        "{% set ns = namespace(t='') %}{% for m in messages %}{% set ns.t = ns.t ~ m.content %}"
        "{% endfor %}{{ ns.t }}",
        "{% for m in messages %}{% if m.role == 'assistant' %}{{ loop.previtem.content }}"
        "{{ m.content }}{% elif loop.last %}{{ m.content }}{% endif %}{% endfor %}",
    ],
)
def test_a_template_that_hides_whose_text_is_whose_is_refused(source):
    with pytest.raises((LoadError, InputError), match="cannot tell which text is the assistant's"):
        marked(source)
