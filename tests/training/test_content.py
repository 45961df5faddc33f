"""All that a training row says reaches the ids, or the row is bad."""

import json
import random
from itertools import count

import pytest

from raytok import DatasetError, InputError, LoadError
from raytok.engines.options import EncodeOptions
from raytok.training.examples import Examples
from raytok.training.options import ExampleOptions
from tests.assets import expected, folder, renderer, sample, trl_templates
from tests.jobs import A, S, U, call, core_of, job, learned, read_ids, read_rejected

pytestmark = pytest.mark.slow

TIDE = {"name": "tide", "description": "High water", "parameters": {"properties": {"port": {}}}}
TOOLS = [{"type": "function", "function": TIDE}]
PORT = {"port": "Oban"}
CHAT = [U("When?"), A("Six.")]


@pytest.fixture
def ids(tmp_path):
    def encode(name, row, file="a.jsonl", **options):
        options = {"column": "messages", "labels": "assistant"} | options
        encode.summary = job(tmp_path, [row], name, file, **options)
        return read_ids(tmp_path / "out")

    return encode


def wanted(name, chat, **keywords):
    text = renderer(name).apply_chat_template(chat, tokenize=False, **keywords)
    return expected(folder(name), [text], False)


@pytest.mark.parametrize("file", ["a.jsonl", "a.parquet"])
def test_a_system_column_is_the_system_prompt(ids, file):
    terse = wanted("smollm2", [S("Be terse."), *CHAT])
    assert ids("smollm2", {"System": "Be terse.", "messages": CHAT}, file) == terse
    assert (
        ids("smollm2", {"system": "Be terse.", "messages": [S("Be terse."), *CHAT]}, file) == terse
    )
    assert ids("smollm2", {"system": "", "messages": CHAT}, file) == wanted("smollm2", CHAT)
    with pytest.raises(DatasetError, match="two system prompts"):
        ids("smollm2", {"system": "Be terse.", "messages": [S("Ramble."), *CHAT]}, file)


def test_the_older_form_of_calls_and_tools_is_read(ids):
    older = A(None, function_call={"name": "tide", "arguments": json.dumps(PORT)})
    result = {"role": "function", "name": "tide", "content": "6:42"}
    chat = [CHAT[0], A("", tool_calls=[call(PORT)]), result | {"role": "tool"}, CHAT[1]]
    row = {"functions": [TIDE], "messages": [CHAT[0], older, result, CHAT[1]]}
    assert ids("qwen3", row) == wanted("qwen3", chat, tools=TOOLS)


@pytest.mark.parametrize("arguments", [json.dumps(PORT), json.dumps(json.dumps(PORT))])
def test_arguments_may_be_json_text_once_or_twice(ids, arguments):
    given, meant = ([CHAT[0], A("", tool_calls=[call(each)])] for each in (arguments, PORT))
    assert ids("qwen3", {"messages": given}) == wanted("qwen3", meant)


@pytest.mark.parametrize("arguments", ["{'port': 'Oban'}", '{"port": "Ob', "print(1)", "[1]", 7])
def test_arguments_that_cannot_be_read_make_a_bad_row(ids, arguments):
    with pytest.raises(DatasetError, match=r"line 1: the arguments of a call in messages\[1\]"):
        ids("qwen3", {"messages": [CHAT[0], A("", tool_calls=[call(arguments)])]})


@pytest.mark.parametrize(
    ("name", "row", "lost", "kind"),
    [
        (
            "smollm2",
            {"messages": [*CHAT, U("?"), A("", tool_calls=[call(PORT)])]},
            "tool_calls",
            "tools",
        ),
        ("gemma3", {"messages": CHAT, "tools": TOOLS}, r"tools\[0\]", "tools"),
        (
            "llama3",
            {"messages": [U("?"), A("Six.", reasoning_content="Moon.")]},
            "reasoning",
            "reasoning",
        ),
        (
            "qwen3",
            {"messages": [U("?"), A("<think>Moon.</think>Sun.</think>Six.")]},
            "reasoning",
            "reasoning",
        ),
        ("qwen3", {"messages": [{"role": "judge", "content": "Ok"}, *CHAT]}, "judge", "messages"),
    ],
)
def test_what_a_template_leaves_out_is_refused_unless_it_is_dropped_by_name(
    ids, out, name, row, lost, kind
):
    with pytest.raises(DatasetError, match=rf"leaves out .*{lost}.*drop=\['{kind}'\]"):
        ids(name, row)
    ids(name, row, drop=[kind])
    assert ids.summary[f"dropped_{kind}".replace("tools", "calls")] == 1
    [[answer]] = learned(out, name)  # and not the bare end of a turn
    assert "Six." in answer


def test_reasoning_of_earlier_turns_may_be_left_out_and_is_counted(ids):
    ids(
        "qwen3", {"messages": [U("a"), A("b", reasoning="Moon."), U("c"), A("d", reasoning="Sun.")]}
    )
    assert ids.summary["dropped_reasoning"] == 1


@pytest.mark.parametrize(
    "mark", [{"loss": False}, {"train": 0}, {"Training": "false"}, {"weight": 0.0}]
)
def test_a_turn_that_is_marked_is_not_learned(ids, out, mark):
    ids(
        "smollm2", {"messages": [U("2+2?"), A("Five.", **mark), U("Again."), A("Four.", loss=True)]}
    )
    assert learned(out, "smollm2") == [["Four.<|im_end|>"]]


@pytest.mark.parametrize(
    "mark", [{"loss_mask": 0}, {"masked": True}, {"weight": 0.5}, {"train": "no"}]
)
def test_a_mark_that_is_not_understood_makes_a_bad_row(ids, mark):
    with pytest.raises(DatasetError, match="may say what is learned"):
        ids("smollm2", {"messages": [U("2+2?"), A("Five.", **mark)]})


@pytest.mark.parametrize("role", ["function", "ipython", "tool", "environment", "developer"])
def test_no_header_is_learned_after_any_role(ids, out, role):
    ids(
        "llama3", {"messages": [U("?"), A("Looking."), {"role": role, "content": "6"}, A("Early.")]}
    )
    assert learned(out, "llama3") == [["Looking.<|eot_id|>", "Early.<|eot_id|>"]]


@pytest.mark.parametrize("file", ["a.parquet", "a.jsonl", "a.csv"])
@pytest.mark.parametrize("labels", [None, "assistant"])
def test_messages_saved_as_json_text_are_a_chat(ids, file, labels):
    row = {"messages": json.dumps(CHAT), "system": "Be terse."}
    assert ids("gemma3", row, file, labels=labels) == wanted("gemma3", [S("Be terse."), *CHAT])
    with pytest.raises(DatasetError, match="looks like a chat, but is not valid JSON"):
        ids("gemma3", {"messages": str(CHAT)}, file, labels=labels)


def test_in_a_corpus_json_is_text_unless_it_is_all_chats(tmp_path, out):
    texts = [json.dumps(CHAT), "High water"]
    job(tmp_path, [{"text": text} for text in texts])
    assert read_ids(out) == expected(folder("smollm2"), texts)
    with pytest.raises(DatasetError, match="holds chats as JSON text"):
        job(tmp_path, [{"text": texts[0]}] * 2)
    job(tmp_path, [{"text": texts[0]}] * 2, text_template="{{text}}")
    assert read_ids(out) == expected(folder("smollm2"), texts[:1] * 2)


def test_every_bad_row_of_a_shape_is_set_aside(tmp_path, out):
    bad = {"messages": [CHAT[0], A("", tool_calls=[call(PORT)])]}
    job(tmp_path, [bad, {"messages": CHAT}, bad], column="messages", skip_bad_rows=True)
    assert [row["line"] for row in read_rejected(out)] == [1, 3]


class Planter(random.Random):
    """Makes rows in which every text is a marker, and lists those that must be in the ids."""

    def marker(self):
        self.markers.append(f"zq{next(self.numbers)}qz")
        return self.markers[-1]

    def content(self):
        parts = [{"type": "text", "text": self.marker()} for _ in range(self.choice([1, 1, 2]))]
        return parts if len(parts) > 1 else parts[0]["text"]

    def row(self):
        self.markers, self.numbers, row = [], count(), {}
        if has_tools := self.random() < 0.4:
            properties = {self.marker(): {"type": "string", "description": self.marker()}}
            function = {"name": self.marker(), "description": self.marker()}
            function["parameters"] = {"type": "object", "properties": properties, "required": []}
            row["tools"] = [{"type": "function", "function": function}]
        messages = [S(self.content())] if self.random() < 0.3 else []
        row["system"] = self.marker() if not messages and self.random() < 0.3 else None
        for _ in range(self.randint(1, 3)):
            messages.append(U(self.content()))
            if has_tools and self.random() < 0.6:
                calls = [
                    call({self.marker(): self.marker()}, self.marker()) | {"id": f"a1b2c3d4{n}"}
                    for n in range(self.choice([1, 1, 2]))
                ]
                messages.append(
                    A(self.content() if self.random() < 0.3 else None, tool_calls=calls)
                )
                messages += [
                    {"role": "tool", "content": self.marker(), "tool_call_id": c["id"]}
                    for c in calls
                ]
            messages.append(
                A(self.content(), **{"reasoning": "earlier"} if self.random() < 0.2 else {})
            )
        messages[-1].pop("reasoning", None)
        if (style := self.random()) < 0.2:
            messages[-1]["reasoning_content"] = self.marker()
        elif style < 0.3 and isinstance(answer := messages[-1]["content"], str):
            messages[-1]["content"] = f"<think>{self.marker()}</think>{answer}"
        return row | {"text": messages}


def test_on_all_of_trls_templates_each_marker_is_there_or_the_row_is_refused():
    paths = sorted(trl_templates().glob("*.jinja"))
    core, accepted, refused = core_of(folder("smollm2")), {}, 0
    for path in paths:
        labels = "assistant" if path in sample(paths, 20) else None  # tracing is slow to compile
        examples = Examples(core, ExampleOptions(labels=labels, chat_template=path.read_text()))
        for seed in sample(range(200), 12):
            row = (planter := Planter(f"{path.name} {seed}")).row()
            try:
                [text] = examples.of(row).texts
            except (InputError, LoadError):
                refused += 1
                continue
            spelled = core.decoder.decode(core.encode_text(text, EncodeOptions()), False).lower()
            assert [m for m in planter.markers if m not in spelled] == [], (path.name, seed)
            accepted[path] = accepted.get(path, 0) + 1
    assert len(accepted) >= 0.95 * len(paths) > 100 and sum(accepted.values()) > refused > 0
