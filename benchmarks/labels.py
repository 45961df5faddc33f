"""Checks the labels of models' own templates against the tagged copies in TRL's package.

    python -m benchmarks.labels --tokenizer FOLDER --templates SITE_PACKAGES/trl/chat_templates

A template is compared with every `*_training.jinja` that renders a chat to the same text, and
agrees if one of them tags the same characters, whitespace aside. With or without one, it must learn
every text of the assistant's that it writes, and none of any other role's.
"""

import argparse
import json
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from transformers.utils.chat_template_utils import render_jinja_template

import raytok
from raytok.chat.drops import DROPS
from raytok.chat.template import Template
from raytok.training.chats import TrainingTemplate

TOOL = {
    "name": "tide",
    "description": "Tides.",
    "parameters": {
        "type": "object",
        "properties": {"port": {"type": "string", "description": "?"}},
    },
}


def turn(role, number, **fields):
    return {
        "role": role,
        "content": f"{'Learn' if role == 'assistant' else 'Leak'}{number}",
        **fields,
    }


def chats():
    function = {"name": "tide", "arguments": {"port": "LearnPort"}}
    call = {"id": "a1b2c3d4e", "type": "function", "function": function}
    thought = dict.fromkeys(["reasoning_content", "thinking"], "LearnThought")
    exchange = [turn("user", 1), turn("assistant", 2), turn("user", 3), turn("assistant", 4)]
    yield exchange[:2], None
    yield exchange, None
    yield [turn("system", 0), *exchange], None
    yield [*exchange[:3], exchange[3] | thought], None
    calling = turn("assistant", 2, content="", tool_calls=[call])
    result = turn("tool", 3, name="tide", tool_call_id=call["id"])
    yield [exchange[0], calling, result, exchange[3]], [{"type": "function", "function": TOOL}]


def characters(text, spans):
    return {at for start, stop in spans for at in range(start, stop) if not text[at].isspace()}


def tagged(paths, tokens):
    """By a chat's text, what each training template learns of it."""
    found = defaultdict(list)
    for path in paths:
        for messages, tools in chats():
            with suppress(Exception):  # it has no role for some message
                [text], [spans] = render_jinja_template(
                    [messages], tools, chat_template=path.read_text(),
                    return_assistant_tokens_mask=True, **tokens,
                )  # fmt: skip
                found[text].append(characters(text, spans))
    return found


def verdict(path, spec, theirs):
    template = TrainingTemplate(Template.of(spec, path.read_text(), False), path.name, {}, DROPS)
    agreements, rendered = [], 0
    for messages, tools in chats():
        answers = [
            index for index, message in enumerate(messages) if message["role"] == "assistant"
        ]
        try:
            variables = template.variables(template.read(messages), tools)
            judged = template.check(variables, answers, True)
            text, spans = template.labeller.render(template.fitted(variables, judged), answers)
        except raytok.LoadError:
            return "refused"
        except raytok.InputError:
            continue
        rendered += 1
        learned = "\n".join(text[start:stop] for start, stop in spans)
        if "Leak" in learned or learned.count("Learn") != text.count("Learn"):
            return "WRONG"
        agreements += [characters(text, spans) in theirs[text]] if text in theirs else []
    if not rendered:
        return "refused"
    if not all(agreements) and "endgeneration" in path.read_text():
        return "follows its own tags"
    return (
        "no copy renders the same" if not agreements else "agrees" if all(agreements) else "differs"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", required=True)
    parser.add_argument("--templates", type=Path, required=True)
    arguments = parser.parse_args()
    spec = raytok.Tokenizer.load(arguments.tokenizer, "reference")._core.spec
    copies = set(arguments.templates.glob("*_training.jinja"))
    theirs, results = tagged(copies, spec.named_tokens), defaultdict(list)
    for path in sorted(set(arguments.templates.glob("*.jinja")) - copies):
        results[verdict(path, spec, theirs)].append(path.stem)
    print(
        json.dumps(
            {name: len(each) if name == "agrees" else each for name, each in results.items()}
        )
    )


if __name__ == "__main__":
    main()
