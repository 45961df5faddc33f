"""Finds the text of a chat that a model should learn, on the model's own template.

A trace says which text an assistant's message produced. Learned is what the model would have had to
generate of it: from the end of the generation prompt, which is the role's header, to the end of the
turn, which `endings.py` knows. Both are found once for each template, by rendering small chats.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from raytok.chat.fitting import for_training
from raytok.chat.habits import Habits
from raytok.chat.marks import CALL_IDS, Mark, mark
from raytok.chat.message import TOOL_ROLES, Messages, Variables
from raytok.chat.tags import TAG, beginnings, shared_beginning
from raytok.engines.options import Span
from raytok.errors import InputError, LoadError
from raytok.options import option
from raytok.training.endings import endings_of

if TYPE_CHECKING:
    from raytok.chat.jinja.tracing import Segment, Trace

_ROLE_NAMES = re.compile(r"assistant|model|chatbot", re.IGNORECASE)
_CALL = {"id": CALL_IDS[0], "type": "function", "function": {"name": "f", "arguments": {"a": "b"}}}


class Labeller:
    """For one template, and one set of variables besides the messages and the tools."""

    def __init__(self, habits: Habits, name: str, variables: Variables) -> None:
        self._habits, self._template = habits, habits.template
        self._name, self._variables = name, variables
        self._headers: dict[str, list[str]] = {}
        """By the role of the message before. Each has its beginnings, the longest first."""
        if not self._template.traced.has_tags:
            self._check_turns()
            self._ending = endings_of(self._template, variables).closing
            self._header_after("user")

    def render(self, variables: dict[str, Any], learned: Collection[int]) -> tuple[str, list[Span]]:
        """The text, and where in it the messages with these indices are to be learned."""
        trace, messages = self._template.trace(variables)
        indices = {id(message): index for index, message in enumerate(messages)}
        if self._template.traced.has_tags:
            return trace.text, self._tagged(trace, messages, indices, learned)
        spans, previous = [], -1
        for segment in trace.segments:
            assert segment.message is not None
            index = indices.get(id(segment.message))
            if index is None and segment.message["role"] == "assistant":  # the template's own copy
                index = indices[id(segment.message)] = _next_answer(messages, previous)
            if index is not None and index in learned:
                start = segment.start
                if index > previous:
                    start = self._after_header(trace.text, segment, messages, index)
                spans.append((start, self._end_of_turn(trace.text, start, segment)))
                if segment is trace.segments[-1] and self._is_eos(trace.text[segment.stop :]):
                    spans[-1] = start, len(trace.text.rstrip())
            if index is not None and segment.message["role"] == "assistant":
                previous = index
        return trace.text, [(start, stop) for start, stop in spans if start < stop]

    def check(
        self,
        marked: Variables,
        learned: Collection[int],
        marks: list[Mark],
        owners: Collection[int],
    ) -> None:
        """Refuses a marked chat unless the marks that would be learned are those of `owners`."""
        if self._template.traced.has_tags:
            return
        text, spans = self.render(marked, learned)
        inside = "\n".join(text[start:stop] for start, stop in spans)
        for each in marks:
            if each.text in text and (each.text in inside) != (each.loss.message in owners):
                raise InputError(self._unsure(f"it mixes {each.loss.name} with another message"))

    def _tagged(
        self, trace: Trace, messages: Messages, indices: dict[int, int], learned: Collection[int]
    ) -> list[Span]:
        if len(learned) == sum(message["role"] == "assistant" for message in messages):
            return [(start, stop) for start, stop, *_ in trace.tagged]
        if any(id(tag.message) not in indices for tag in trace.tagged):
            raise InputError(self._unsure("a generation tag is in no loop over the messages"))
        return [(t.start, t.stop) for t in trace.tagged if indices[id(t.message)] in learned]

    def _after_header(self, text: str, segment: Segment, messages: Messages, index: int) -> int:
        for header in self._header_after(messages[index - 1]["role"] if index else ""):
            if text.startswith(header, segment.start, segment.stop):
                return segment.start + len(header)
        return segment.start

    def _end_of_turn(self, text: str, start: int, segment: Segment) -> int:
        stop = segment.stop
        if segment.is_interrupted or not self._ending:  # it ends by beginning the next message
            return tag.end() if (tag := TAG.match(text, stop)) else stop
        if self._ending.strip():  # the line break after it is not the model's to write
            while stop > start and text[stop - 1].isspace():
                stop -= 1
        return stop

    def _is_eos(self, text: str) -> bool:
        return text.strip() == self._template.named_tokens.get("eos_token")

    # ---- What is learned about the template

    def _check_turns(self) -> None:
        """Refuses a template in which an answer's turn runs on into the next."""
        chat = [_probe(role, n) for n, role in enumerate(_EXCHANGE)]
        try:
            trace = self._trace(self._variables, chat)
        except InputError as error:
            raise LoadError(self._unsure(str(error))) from None
        (opening, _), (_, ending), (header, _) = (self._around(trace, n) for n in range(len(chat)))
        if opening.strip() and not header.strip() and ending.rstrip().endswith(opening.split()[-1]):
            raise LoadError(self._unsure("it writes the user's header as part of an answer"))

    def _header_after(self, role: str) -> list[str]:
        if role not in self._headers:
            try:
                self._headers[role] = self._find_header(role)
            except InputError:  # it refuses the probe, and may yet take the chat
                self._headers[role] = self._header_after("user") if role != "user" else []
        return self._headers[role]

    def _find_header(self, previous_role: str) -> list[str]:
        leading = _LEADING_TO.get(previous_role, ("user", "assistant", previous_role))
        before = [_probe(role, n) for n, role in enumerate(leading)]
        if previous_role in TOOL_ROLES:
            before[1] = before[1] | {"tool_calls": [_CALL]}
            before[2] = before[2] | {"tool_call_id": _CALL["id"], "name": "f"}
        chat = [*before, _probe("assistant", len(before)), _probe("user", "last")]
        trace = self._trace(self._variables, chat)
        lead, _ = self._around(trace, len(before))
        if not before:
            return beginnings(lead)
        bare, prompt = (
            self._trace(self._variables | {"add_generation_prompt": flag}, before).text
            for flag in (False, True)
        )
        if prompt == bare:
            return beginnings(lead)
        if (anchor := mark(len(before) - 1)) not in prompt and previous_role != "user":
            return self._header_after("user")
        between = trace.text.partition(anchor)[2].partition(lead + mark(len(before)))[0]
        header = prompt.partition(anchor)[2]
        if header.startswith(between):
            header = header[len(between) :]
        else:
            header = prompt[len(shared_beginning(bare, prompt)) :]
        header = lead[: len(lead) - len(lead.lstrip())] + header.lstrip() if header.strip() else ""
        if _ROLE_NAMES.search(lead, len(shared := shared_beginning(lead, header))):
            raise LoadError(self._unsure("its generation prompt is not the header of an answer"))
        # What the prompt writes ahead for the model counts only if an answer has all of it.
        return [header, *beginnings(shared.partition("<think>")[0])]

    def _around(self, trace: Trace, label: int) -> tuple[str, str]:
        """What a probe's message produced before and after its text."""
        for start, stop, *_ in trace.segments:
            before, found, after = trace.text[start:stop].partition(mark(label))
            if found:
                return before, after
        raise LoadError(self._unsure("it does not write the messages out in a loop over them"))

    def _trace(self, variables: Variables, messages: list[dict[str, Any]]) -> Trace:
        fitted = for_training(variables | {"messages": messages}, self._habits)
        return self._template.trace(fitted)[0]

    def _unsure(self, cause: str) -> str:
        return (
            f"cannot tell which text is the assistant's in {self._name}: {cause}; "
            f"pass a {option('chat_template')} with {{% generation %}} tags"
        )


_EXCHANGE = ("user", "assistant", "user")
_LEADING_TO = {
    "": (),
    "user": ("user",),
    "developer": ("developer",),
    "system": ("system",),
    "assistant": ("user", "assistant"),
}


def _probe(role: str, label: object) -> dict[str, Any]:
    return {"role": role, "content": mark(label)}


def _next_answer(messages: Messages, after: int) -> int:
    later = range(after + 1, len(messages))
    return next((index for index in later if messages[index]["role"] == "assistant"), after)
