"""Makes a training example of a row: its text, and which of that is learned."""

import json
from itertools import takewhile
from typing import Any, NamedTuple

from cachetools import LRUCache

from raytok.chat.jinja.environment import MAX_COMPILED_TEMPLATES
from raytok.chat.render import Messages
from raytok.chat.request import template_source
from raytok.core.core import Core
from raytok.datasets.options import JobOptions
from raytok.datasets.readers.columns import Record
from raytok.errors import InputError
from raytok.training.chats import Rendered, TrainingTemplate
from raytok.training.labels import Span
from raytok.training.text_template import compile_text_template


class Example(NamedTuple):
    texts: tuple[str, ...]
    """One; or a pair's whole chosen text, its whole rejected text, and its prompt."""
    is_chat: bool
    """So its template has put the special tokens in."""
    learned: list[Span] | None = None
    drops_calls: bool = False


class Examples:
    def __init__(self, core: Core, options: JobOptions) -> None:
        self._core, self._spec, self._options = core, core.spec, options
        self._templates: LRUCache[object, TrainingTemplate] = LRUCache(MAX_COMPILED_TEMPLATES)
        self._masks = options.sanitize_control_tokens or options.split_special_tokens

    def of(self, record: Record) -> Example | None:
        """None for a row whose text is null."""
        options = self._options
        if options.text_template is not None:
            answers = [compile_text_template(options.text_template).render(record)]
        else:
            answers = [_value(record, n) for n in (options.column, options.rejected_column) if n]
        prompt = _value(record, options.prompt_column) if options.prompt_column else None
        if None in answers:
            return None
        if list in (type(prompt), *map(type, answers)):
            return self._of_chats(prompt, answers, record)
        if options.labels and not options.prompt_column:
            raise InputError("it is text, not a chat, so --labels needs a --prompt-column")
        texts = [(prompt or "") + answer for answer in answers]
        if options.rejected_column:
            return Example((*texts, texts[0] if prompt is None else prompt), False)
        return Example((texts[0],), False, [(len(prompt or ""), len(texts[0]))])

    def _of_chats(self, prompt: Any, answers: list[Any], record: Record) -> Example:
        options, tools = self._options, _json_value(record, "tools", list)
        variables = _json_value(record, "chat_template_kwargs", dict)
        if self._masks:
            given = [prompt, answers, tools, variables]
            only_special = not options.sanitize_control_tokens
            prompt, answers, tools, variables = self._core.sanitizer.mask(given, only_special)
        template = self._template(tools is not None, variables)
        opening = template.messages(_as_messages(prompt, "user")) if prompt else []
        chats = [self._joined(template, opening, answer) for answer in answers]
        if options.rejected_column:
            shared = _shared_messages(*chats)[: len(opening) or None]
            pair = [self._framed(template.render(chat, tools)) for chat in chats]
            asked = (
                self._framed(template.render(shared, tools, True), False).texts if shared else [""]
            )
            texts = (*pair[0].texts, *pair[1].texts, *asked)
            return Example(texts, True, None, pair[0].drops_calls or pair[1].drops_calls)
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
        if (
            template := self._templates.get(key := (has_tools, variables and repr(variables)))
        ) is None:
            source = template_source(self._spec, given := self._options.chat_template, has_tools)
            name = "--chat-template" if given else f"the chat template of {self._spec.name}"
            template = self._templates[key] = TrainingTemplate(
                self._spec, source, name, variables or {}
            )
        return template

    def _framed(self, rendered: Rendered, is_whole: bool = True) -> Example:
        """With exactly one BOS or EOS if the caller asked for it, and with none if against it."""
        text, spans, drops_calls = rendered
        if self._masks and text != self._core.sanitizer.unescaped(text):
            unescaped = self._core.sanitizer.unescaped
            spans = [(len(unescaped(text[:a])), len(unescaped(text[:b]))) for a, b in spans]
            text = unescaped(text)
        wants_bos, wants_eos = self._spec.overrides
        if wants_bos is not None:
            bos, before = self._token("bos_token", self._spec.before), len(text)
            text = bos * wants_bos + text.removeprefix(bos)
            spans = [(max(a + len(text) - before, 0), b + len(text) - before) for a, b in spans]
        if wants_eos is not None and is_whole:
            eos, ending = self._token("eos_token", self._spec.after), text.rstrip()
            if not wants_eos:
                text = ending.removesuffix(eos) if eos and ending.endswith(eos) else text
                spans = [(a, min(b, len(text))) for a, b in spans]
            elif not ending.endswith(eos):
                is_learned = bool(spans) and spans[-1][1] >= len(ending)
                spans = spans + [(len(text), len(text + eos))] * is_learned
                text += eos
        return Example((text,), True, spans, drops_calls)

    def _token(self, name: str, ids: tuple[int, ...]) -> str:
        named = self._spec.named_tokens.get(name)
        return named or "".join(map(self._core.reference.token_text, ids))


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
