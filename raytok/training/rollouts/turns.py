"""Makes the ids between a sampled turn and the next generation prompt."""

from collections.abc import Hashable, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from raytok.chat.audit import find_losses, shape_of, with_parts_joined
from raytok.chat.drops import refusal
from raytok.chat.masking import ControlTokens
from raytok.chat.request import Chat
from raytok.chat.sanitize import Sanitizer
from raytok.chat.template import TOOL_ROLES, Messages
from raytok.core.core import Core
from raytok.engines.options import EncodeOptions
from raytok.errors import InputError, LoadError
from raytok.tokens import Ids
from raytok.training.rollouts.endings import endings_of, last_tag
from raytok.training.rollouts.stand_ins import (
    CALL_FORMS,
    TEXT_FORMS,
    UNKNOWN_NAME,
    Call,
    Form,
    tail_of,
)

MAX_ENDING_IDS = 128
_BARE = EncodeOptions()


class _Way(NamedTuple):
    """How to render some messages after a stand-in."""

    form: Form
    joins_parts: bool = False
    needs_opening: bool = True
    """Whether the tail depends on the first messages or the tools, which are slow to render."""


class Turns:
    """For one rollout and its forks."""

    def __init__(self, core: Core, chat: Chat) -> None:
        self.core, self.chat, self._template = core, chat, chat.template_of(core.spec)
        self._variables = chat.checked_variables(self._template)
        self._lean_variables = self._variables | {"messages": None, "tools": None}
        self._endings = endings_of(self._template, self._lean_variables)
        self._ways: dict[Hashable, _Way] = {}

    @property
    def stop_ids(self) -> list[int]:
        ids = [*map(self.core.reference.token_id, self._endings.stops), self.core.spec.eos_id]
        return [each for each in dict.fromkeys(ids) if each is not None]

    def ids_after(self, sampled: Ids, calls: list[Call], messages: Messages) -> Ids:
        """`calls` are those of the sampled turn, if the caller has named them."""
        sampled, endings = sampled[-MAX_ENDING_IDS:], self._endings
        text = self.core.decoder.decode(sampled, False)
        if not calls and endings.call != endings.text and text.endswith(endings.call):
            calls = [Call()] * (not _results(messages))
        shape = shape_of({"messages": messages, "tools": None}), len(calls)
        if (way := self._ways.get(shape)) is None:
            way = self._ways[shape] = self._choose(calls, messages)
        tail, sanitizer = self._tail(way, calls, messages)
        if UNKNOWN_NAME in tail:
            raise InputError(
                f'{self._template.name} writes the tool\'s name; give each result a "name", or '
                "give add_sampled the message with its tool_calls"
            )
        tail, ending = endings.start_in(tail, way.form.has_calls)
        for written, size in endings.ways_to_end(tail, ending):
            token_id = self._added_id(tag := last_tag(written))
            # A model may spell a token out, and that ends nothing.
            if text.endswith(written) and (
                token_id is None or _is_last(token_id, written, sampled)
            ):
                return self._encode("a" if token_id is None else tag, tail[size:], sanitizer)
        return self._encode("a", tail, sanitizer)

    def _added_id(self, tag: str) -> int | None:
        is_added = tag in self.core.derived(ControlTokens).all
        return self.core.reference.token_id(tag) if is_added else None

    def _encode(self, context: str, text: str, sanitizer: Sanitizer | None) -> Ids:
        """As it is encoded after `context`. By itself, it might gain a space at its start."""

        def encode(text: str) -> Ids:
            if sanitizer:
                return sanitizer.encode(self.core, text)
            return self.core.encode_text(text, _BARE)

        before, ids = self.core.encode_text(context, _BARE), encode(context + text)
        return (
            ids[len(before) :] if ids[: len(before)].tolist() == before.tolist() else encode(text)
        )

    def _chat(
        self, way: _Way, calls: list[Call], messages: Messages, history: Sequence[Any] = ()
    ) -> tuple[dict[str, Any], Sanitizer | None]:
        variables = self._variables if way.needs_opening else self._lean_variables
        opening = variables["messages"] or [way.form.message("user", "a")]
        if way.joins_parts:
            messages = with_parts_joined({"messages": messages})[0]["messages"]
        # Some templates repeat a call's name in its result, so that is no more trusted.
        named = [{"role": "tool", "name": name, "tool_call_id": id} for name, id in calls]
        variables, sanitizer = self.core.derived(ControlTokens).mask(
            self._template, variables | {"messages": [*opening, *messages, *named]},
            self.chat.sanitize, self.chat.options.split_special_tokens,
        )  # fmt: skip
        masked = iter(variables["messages"])
        opening, messages = (list(islice(masked, len(each))) for each in (opening, messages))
        answer = way.form.answer(_results(list(masked) or messages))
        return variables | {"messages": [*opening, *history, answer, *messages]}, sanitizer

    def _tail(
        self, way: _Way, calls: list[Call], messages: Messages, history: Sequence[Any] = ()
    ) -> tuple[str, Sanitizer | None]:
        variables, sanitizer = self._chat(way, calls, messages, history)
        return tail_of(self._template, variables, variables["messages"]), sanitizer

    # ---- The first time that messages have some shape

    def _choose(self, calls: list[Call], messages: Messages) -> _Way:
        way = self._first_that_works(calls, messages)
        tail, _ = self._tail(way, calls, messages)
        text, made_up = Form(way.form.as_parts).exchange([]), [Call("f")]
        for history in text, [*text, *way.form.exchange(made_up * way.form.has_calls), *text]:
            with suppress(InputError):
                if self._tail(way, calls, messages, history)[0] != tail:
                    raise LoadError(
                        f"what {self._template.name} writes for these messages depends on the "
                        "turns before them, which a rollout keeps only as ids; use encode_chat"
                    )
        with suppress(InputError):
            if self._tail(lean := way._replace(needs_opening=False), calls, messages)[0] == tail:
                return lean
        return way

    def _first_that_works(self, calls: list[Call], messages: Messages) -> _Way:
        forms = [*CALL_FORMS * bool(calls or _results(messages)), *TEXT_FORMS]
        errors: list[InputError] = []
        for way in (_Way(form, joins) for joins in (False, True) for form in forms):
            try:
                self._tail(way, calls, messages)
                self._audit(way, calls, messages)
            except InputError as error:
                errors.append(error)
            else:
                return way
        raise next((each for each in errors if "an answer" not in str(each)), errors[0])

    def _audit(self, way: _Way, calls: list[Call], messages: Messages) -> None:
        variables, _ = self._chat(way, calls, messages)
        first = len(variables["messages"]) - len(messages)
        losses = with_parts_joined({"messages": messages})[1] if way.joins_parts else []
        for loss in find_losses(self._template, variables):
            if loss.message is not None and loss.message >= first:
                name = loss.name.replace(f"[{loss.message}]", f"[{loss.message - first}]", 1)
                losses.append(loss._replace(name=name))
        for loss in losses:
            if loss.kind not in self.chat.drop or "Python" in loss.name:
                raise refusal(self._template.name, loss)


def _results(messages: Messages) -> list[Call]:
    """The calls that these answer."""
    return [
        Call(message.get("name") or UNKNOWN_NAME, message.get("tool_call_id"))
        for message in messages
        if message["role"] in TOOL_ROLES
    ]


def _is_last(token_id: int, written: str, sampled: Ids) -> bool:
    """Whether it is among the ids that can spell the blanks after it."""
    return token_id in sampled[len(written.rstrip()) - len(written) - 1 :].tolist()
