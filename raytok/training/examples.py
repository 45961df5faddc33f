"""Makes a training example of a row: its text, and which of that is learned."""

from datetime import datetime
from itertools import chain, islice, takewhile
from typing import Any

from cachetools import LRUCache

from raytok.chat.masking import ControlTokens
from raytok.chat.message import Messages, Variables
from raytok.chat.request import refuse_unread
from raytok.chat.sanitize import Sanitizer
from raytok.chat.template import MAX_TEMPLATES, Template
from raytok.core.core import Core
from raytok.engines.options import Span, overrule_template
from raytok.errors import InputError
from raytok.options import option
from raytok.training.chats import TrainingTemplate, answers_in
from raytok.training.forms import (
    as_answer,
    as_chat,
    is_a_message,
    is_learned,
    json_value,
    tools_of,
)
from raytok.training.kinds import Example, Kind, Record
from raytok.training.options import ExampleOptions
from raytok.training.recipe import Holds


class Examples:
    def __init__(self, core: Core, options: ExampleOptions, holds: Holds | None = None) -> None:
        self._core, self._spec, self._options = core, core.spec, options
        self._templates: LRUCache[object, TrainingTemplate] = LRUCache(MAX_TEMPLATES)
        self._text_template = options.compiled("text_template")
        self._prompt_template = options.compiled("prompt_template")
        self._has_labels = options.has_labels
        self._is_corpus = options.is_corpus or holds == "documents"
        self._takes_one_message = options.has_prompt or bool(options.rejected_column)
        self._tokens = core.derived(ControlTokens)
        self._eod = self._tokens.all.intersection([options.append_eod])

    def of(self, record: Record) -> Example | None:
        """None for a row whose text is null."""
        options = self._options
        names = filter(None, [options.rejected_column, options.pair_column])
        answers = [
            self._text_template.render(record)
            if self._text_template
            else self._value(record, options.column, True),
            *(self._value(record, name, True) for name in names),
        ]
        if None in answers:
            return None
        if options.pair_column:
            return Example(Kind.SENTENCE_PAIR, tuple(answers))
        prompt = self._prompt(record)
        if options.as_chat and not prompt and str in map(type, answers):
            raise InputError(f"it has no prompt, which {option('as_chat', True)} needs")
        match kind := Kind.of([prompt, *answers], options):
            case Kind.TEXT:
                return Example(kind, (answers[0],))
            case Kind.CHAT:
                return self._chat(prompt, answers[0], record)
            case Kind.CHAT_PAIR:
                return self._chat_pair(prompt, answers, record)
        if kind is Kind.PAIR and prompt and all(answer.startswith(prompt) for answer in answers):
            answers = [answer.removeprefix(prompt) for answer in answers]
        texts = [(prompt or "") + self._with_one_eos(answer) for answer in answers]
        if kind is Kind.PAIR:
            texts.append(texts[0] if prompt is None else prompt)
        learned = [(len(prompt or ""), len(texts[0]))]
        return Example(kind, tuple(texts), learned, is_unanswered=not all(answers))

    def _prompt(self, record: Record) -> Any:
        if self._prompt_template:
            return self._prompt_template.render(record)
        name = self._options.prompt_column or ("prompt" if self._options.rejected_column else None)
        return self._value(record, name) if name else None

    def _value(self, record: Record, name: str, is_answer: bool = False) -> Any:
        """Text, a list of messages, or None."""
        if isinstance(value := record.get(name), bytes):
            value = value.decode()
        is_text_only = bool(self._options.pair_column)
        if value is None or (isinstance(value, str) and (self._is_corpus or is_text_only)):
            return value
        if isinstance(value, str):
            return as_answer(value) if is_answer and self._takes_one_message else as_chat(value)
        if is_text_only or not (isinstance(value, list) or is_a_message(value)):
            raise InputError(f'"{name}" is {value!r:.40}, not text')
        return value if isinstance(value, list) else [value]

    def _with_one_eos(self, answer: str) -> str:
        """So that one that it has is at its very end, where it is not added again."""
        eos, rest = self._spec.named_tokens.get("eos_token"), answer
        while eos and (trimmed := rest.rstrip()).endswith(eos):
            rest = trimmed.removesuffix(eos)
        return answer if rest is answer else rest + (eos or "")

    def _chat(self, prompt: Any, answer: Any, record: Record) -> Example:
        template, [variables], given = self._read(prompt, [answer], record)
        messages = variables["messages"]
        learned = answers_in(variables)
        del learned[: sum(each["role"] == "assistant" for each in given)]
        if self._has_labels:
            marked = [i for i, each in enumerate(messages) if not is_learned(each, i)]
            learned = learned[-1 if self._options.labels == "last" else 0 :]
            learned = [index for index in learned if index not in marked] if marked else learned
        else:
            variables["add_generation_prompt"] = template.is_prompted(messages)
        verdict = template.check(variables, learned, self._has_labels)
        variables, sanitizer = self._mask(template, template.fitted(variables, verdict))
        if self._has_labels:
            text, spans = template.labeller.render(variables, verdict.fitted_answers)
        else:
            text, spans = template.template.render(variables), []
        text, spans = self._finished(text, spans, sanitizer)
        is_unanswered = self._options.as_chat and not answer
        return Example(Kind.CHAT, (text,), spans, sanitizer, verdict.counts, is_unanswered)

    def _chat_pair(self, prompt: Any, answers: list[Any], record: Record) -> Example:
        template, both, given = self._read(prompt, answers, record)
        chats = [variables["messages"] for variables in both]
        shared = _shared_count(*chats)
        if given and chats[0][: len(given)] == given:
            shared = min(shared, len(given))
        verdicts = [template.check(each, answers_in(each, shared), False) for each in both]

        # All three are masked together, so that one sanitizer serves them.
        three = zip([*chats, chats[0][:shared]], [*verdicts, verdicts[0]], strict=True)
        fitted = [template.fitted(both[0] | {"messages": m}, v)["messages"] for m, v in three]
        masked, sanitizer = self._mask(template, both[0] | {"messages": [*chain(*fitted)]})
        remaining = iter(masked["messages"])

        def next_text(count: int, is_prompt: bool = False) -> str:
            own = {"messages": list(islice(remaining, count)), "add_generation_prompt": is_prompt}
            text = template.template.render(masked | own) if count else ""
            return text and self._finished(text, [], sanitizer, not is_prompt)[0]

        texts = (
            next_text(len(fitted[0])),
            next_text(len(fitted[1])),
            next_text(len(fitted[2]), True),
        )
        is_answered = all(
            any(chat[index].get("content") or len(chat[index]) > 2 for index in verdict.answers)
            for chat, verdict in zip(chats, verdicts, strict=True)
        )
        counts = tuple({*verdicts[0].counts, *verdicts[1].counts})
        return Example(Kind.CHAT_PAIR, texts, None, sanitizer, counts, not is_answered)

    def _read(
        self, prompt: Any, answers: list[Any], record: Record
    ) -> tuple[TrainingTemplate, list[Variables], Messages]:
        """Returns the template, its variables for the prompt with each answer, and the prompt."""
        tools, system = tools_of(record), record.get(self._options.system_column or "system")
        system = system.decode() if isinstance(system, bytes) else system
        template = self._template(
            tools is not None, json_value(record, "chat_template_kwargs", dict)
        )
        opening = template.read(_as_messages(prompt, "user")) if prompt else []
        chats = []
        for answer in answers:
            is_missing = opening and answer == []
            messages = [] if is_missing else template.read(_as_messages(answer, "assistant"))
            chats.append(template.variables(_joined(opening, messages), tools, system))
        given = template.variables(opening, tools, system)["messages"] if opening else []
        return template, chats, given

    def _template(self, has_tools: bool, variables: dict[str, Any] | None) -> TrainingTemplate:
        key, given = (has_tools, variables and repr(variables)), self._options.chat_template
        if (found := self._templates.get(key)) is None:
            template = Template.of(self._spec, given, has_tools)
            name = option("chat_template") if given else template.name
            refuse_unread(variables or {}, template)
            variables = dict(variables or {})
            if self._options.date:
                variables["strftime_now"] = datetime.fromisoformat(self._options.date).strftime
            found = TrainingTemplate(template, name, variables, self._options.drop)
            self._templates[key] = found
        return found

    def _mask(
        self, template: TrainingTemplate, variables: dict[str, Any]
    ) -> tuple[dict[str, Any], Sanitizer | None]:
        sanitize, split = self._options.sanitize_control_tokens, self._options.split_special_tokens
        return self._tokens.mask(template.template, variables, sanitize, split, self._eod)

    def _finished(
        self, text: str, spans: list[Span], sanitizer: Sanitizer | None, is_whole: bool = True
    ) -> tuple[str, list[Span]]:
        if sanitizer and text != (unescaped := sanitizer.unescaped)(text):
            spans = [(len(unescaped(text[:a])), len(unescaped(text[:b]))) for a, b in spans]
            text = unescaped(text)
        return overrule_template(self._spec, self._core.reference.token_text, text, spans, is_whole)


def _as_messages(value: Any, role: str) -> Any:
    return [{"role": role, "content": value}] if isinstance(value, str) else value


def _joined(opening: Messages, answer: Messages) -> Messages:
    """Some sets repeat the prompt in each answer: at its start, or as one of its user's turns."""
    if not opening:
        return answer
    said, repeated = ([(m["role"], m.get("content")) for m in each] for each in (opening, answer))
    after_system = repeated[len(repeated) > 1 and repeated[0][0] == "system" :]
    is_one_turn = len(said) == 1 and said[0][0] == "user"
    if said in (repeated[: len(said)], after_system[: len(said)]):
        return answer
    if is_one_turn and after_system and after_system[0][0] == "user":
        turns = [str(content).strip() for role, content in after_system if role == "user"]
        if str(said[0][1]).strip() in turns:
            return answer
    return opening + answer


def _shared_count(first: Messages, second: Messages) -> int:
    pairs = zip(first[:-1], second[:-1], strict=False)
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
