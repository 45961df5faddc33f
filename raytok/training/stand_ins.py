"""A sampled turn is never rendered. A *stand-in* takes its place, and ends in a marker.

What the template writes after that marker, the *tail*, is what follows the sampled ids.
"""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from raytok.chat.marks import CALL_IDS, mark
from raytok.chat.template import Template
from raytok.errors import InputError

MARKER, UNKNOWN_NAME = mark("end"), mark("name")

Messages = list[dict[str, Any]]


class AnswerLeftOut(InputError):
    """The template writes nothing of a stand-in in this form. It may write one in another."""


class Call(NamedTuple):
    name: str = UNKNOWN_NAME
    id: str | None = CALL_IDS[0]


class Form(NamedTuple):
    """One of the ways in which templates want an answer to be given."""

    as_parts: bool
    has_calls: bool = False
    content: str | None = MARKER
    arguments: Any = None

    def message(self, role: str, text: str | None) -> dict[str, Any]:
        content = [{"type": "text", "text": text}] if self.as_parts and text else text
        return {"role": role, "content": content}

    def answer(self, calls: Sequence[Call]) -> dict[str, Any]:
        message = self.message("assistant", self.content)
        return message | {"tool_calls": list(map(self._call, calls))} if self.has_calls else message

    def _call(self, call: Call) -> dict[str, Any]:
        function = {"name": call.name, "arguments": self.arguments}
        return {"type": "function", "function": function} | ({"id": call.id} if call.id else {})

    def exchange(self, calls: Sequence[Call]) -> Messages:
        """An answer, and a message that may follow it."""
        results = [{"role": "tool", "content": "b", "name": n, "tool_call_id": i} for n, i in calls]
        return [self.answer(calls), *(results or [self.message("user", "b")])]


_ARGUMENTS = {"a": MARKER}
TEXT_FORMS = [Form(False), Form(True)]
CALL_FORMS = [
    Form(as_parts, True, content, arguments)
    for as_parts in (False, True)
    for content in ("", None)
    for arguments in (_ARGUMENTS, json.dumps(_ARGUMENTS))
]


def tail_of(template: Template, variables: dict[str, Any], messages: Messages) -> str:
    _, found, tail = template.render(variables | {"messages": messages}).rpartition(MARKER)
    if not found:
        raise AnswerLeftOut(f"{template.name} leaves out an answer")
    return tail
