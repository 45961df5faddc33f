"""Makes a training example of a row: its text, and which of that is learned."""

import json
from itertools import takewhile
from typing import Any

from cachetools import LRUCache

from raytok.chat.masking import Masking
from raytok.chat.template import MAX_TEMPLATES, Messages, Template
from raytok.core.core import Core
from raytok.engines.options import overrule_template
from raytok.errors import InputError
from raytok.options import option
from raytok.training.chats import Rendered, TrainingTemplate
from raytok.training.kinds import Example, Kind, Record
from raytok.training.options import ExampleOptions


class Examples:
    def __init__(self, core: Core, options: ExampleOptions) -> None:
        self._core, self._spec, self._options = core, core.spec, options
        self._templates: LRUCache[object, TrainingTemplate] = LRUCache(MAX_TEMPLATES)
        self._masking = Masking.of(
            core, options.sanitize_control_tokens, options.split_special_tokens
        )

    def of(self, record: Record) -> Example | None:
        """None for a row whose text is null."""
        options = self._options
        if template := options.compiled_text_template:
            answers = [template.render(record)]
        else:
            answers = [_value(record, n) for n in (options.column, options.rejected_column) if n]
        prompt = _value(record, options.prompt_column) if options.prompt_column else None
        if None in answers:
            return None
        kind = Kind.of([prompt, *answers], options)
        if kind in (Kind.CHAT, Kind.CHAT_PAIR):
            return self._of_chats(kind, prompt, answers, record)
        texts = [(prompt or "") + answer for answer in answers]
        if kind is Kind.PAIR:
            return Example(kind, (*texts, texts[0] if prompt is None else prompt))
        return Example(kind, (texts[0],), [(len(prompt or ""), len(texts[0]))])

    def _of_chats(self, kind: Kind, prompt: Any, answers: list[Any], record: Record) -> Example:
        options, tools = self._options, _json_value(record, "tools", list)
        variables = _json_value(record, "chat_template_kwargs", dict)
        prompt, answers, tools, variables = self._masking.mask([prompt, answers, tools, variables])
        template = self._template(tools is not None, variables)
        opening = template.messages(_as_messages(prompt, "user")) if prompt else []
        chats = [self._joined(template, opening, answer) for answer in answers]
        if kind is Kind.CHAT_PAIR:
            shared = _shared_messages(*chats)[: len(opening) or None]
            pair = [self._framed(template.render(chat, tools)) for chat in chats]
            asked = (
                self._framed(template.render(shared, tools, True), False).texts if shared else [""]
            )
            texts = (*pair[0].texts, *pair[1].texts, *asked)
            return Example(kind, texts, None, pair[0].drops_calls or pair[1].drops_calls)
        if not options.has_labels:
            return self._framed(template.render(chats[0], tools))
        roles = [message["role"] for message in chats[0]]
        answered = [index for index, role in enumerate(roles) if role == "assistant"]
        del answered[: sum(message["role"] == "assistant" for message in opening)]
        learned = [
            index
            for index in answered[-1 if options.labels == "last" else 0 :]
            if chats[0][index].get("weight") != 0
        ]
        return self._framed(template.render_labelled(chats[0], tools, learned))

    def _joined(self, template: TrainingTemplate, opening: Messages, answer: Any) -> Messages:
        """Some sets repeat the prompt at the start of each answer."""
        messages = template.messages(_as_messages(answer, "assistant"))
        repeated = messages[len(messages) > 1 and messages[0]["role"] == "system" :]
        if opening in (messages[: len(opening)], repeated[: len(opening)]):
            return messages
        return opening + messages

    def _template(self, has_tools: bool, variables: dict[str, Any] | None) -> TrainingTemplate:
        key, given = (has_tools, variables and repr(variables)), self._options.chat_template
        if (found := self._templates.get(key)) is None:
            name = option("chat_template") if given else f"the chat template of {self._spec.name}"
            template = Template.of(self._spec, given, has_tools)
            found = self._templates[key] = TrainingTemplate(template, name, variables or {})
        return found

    def _framed(self, rendered: Rendered, is_whole: bool = True) -> Example:
        text, learned = self._masking.unescaped(rendered.text, rendered.learned)
        spell = self._core.reference.token_text
        text, learned = overrule_template(self._spec, spell, text, learned, is_whole)
        return Example(Kind.CHAT, (text,), learned, rendered.drops_calls)


def _value(record: Record, name: str) -> Any:
    if isinstance(value := record[name], bytes):
        return value.decode()
    if not isinstance(value, str | list | None):
        raise InputError(f'"{name}" is {value!r:.40}, not text')
    return value


def _json_value(record: Record, name: str, kind: type) -> Any:
    """A file whose columns must each have one type holds it as JSON text."""
    try:
        value = record.get(name)
        value = json.loads(value or "null") if isinstance(value, str | bytes) else value
        if kind is list and isinstance(value, list):
            value = [json.loads(item) if isinstance(item, str) else item for item in value]
    except ValueError as error:
        raise InputError(f'"{name}" is not valid JSON: {error}') from None
    if value and not isinstance(value, kind):
        raise InputError(f'"{name}" is {value!r:.40}, not a {kind.__name__}')
    return value or None


def _as_messages(value: Any, role: str) -> Any:
    return [{"role": role, "content": value}] if isinstance(value, str) else value


def _shared_messages(first: Messages, second: Messages) -> Messages:
    pairs = zip(first[:-1], second[:-1], strict=False)
    return [message for message, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
