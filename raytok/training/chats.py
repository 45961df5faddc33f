"""Renders the chats of a training set, and loses nothing of them that was not given up by name."""

import contextlib
from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple

from cachetools import LRUCache

from raytok.chat.audit import MAX_REMEMBERED_SHAPES, find_losses, shape_of
from raytok.chat.drops import refusal
from raytok.chat.marks import Marked, mark
from raytok.chat.messages import with_known_roles
from raytok.chat.request import checked_messages
from raytok.chat.template import TOOL_ROLES, Messages, Template
from raytok.errors import InputError
from raytok.forks import lazy
from raytok.training.forms import for_a_template, read_message, with_system
from raytok.training.labels import Labeller

_ASKED = {"role": "user", "content": "a"}
_COUNTS = {
    "tools": "dropped_calls",
    "reasoning": "dropped_reasoning",
    "messages": "dropped_messages",
}


class Verdict(NamedTuple):
    """On chats of one shape."""

    learned: tuple[int, ...]
    """Without the answers of which the template leaves nothing."""
    counts: tuple[str, ...]
    """Those that such a chat adds one to."""


class TrainingTemplate:
    """One template, with one set of variables besides the messages and the tools."""

    def __init__(
        self, template: Template, name: str, variables: dict[str, Any], drop: Collection[str] = ()
    ) -> None:
        self.template, self._name, self._drop = template, name, drop
        self._variables = {"tools": None, **variables, "add_generation_prompt": False}
        self._needs_parts = template.takes_parts and not self._shows("user", [], False)
        self._verdicts: LRUCache[Hashable, Verdict] = LRUCache(MAX_REMEMBERED_SHAPES)

    def variables(self, given: Any, tools: Any, system: Any = None) -> dict[str, Any]:
        """For the template, of a row's messages in any form."""
        if not isinstance(given, list) or not given:
            checked_messages(given)
        messages = list(map(read_message, given, range(len(given))))
        if system is not None:
            messages = with_system(messages, system)
        for index, message in enumerate(messages):
            if message["role"] in TOOL_ROLES and message["role"] not in self._tool_roles:
                message = messages[index] = message | {"role": "tool"}
            if len(message) != 2 or type(message.get("content")) is not str or self._needs_parts:
                takes_parts = self.template.takes_parts
                messages[index] = for_a_template(message, index, takes_parts, self._needs_parts)
        messages = with_known_roles(messages, self.template.source)
        return self._variables | {"messages": messages, "tools": tools or self._variables["tools"]}

    def check(
        self, variables: dict[str, Any], learned: Sequence[int], is_labelled: bool
    ) -> Verdict:
        """`learned` are the indices of some answers."""
        key = shape_of(variables), is_labelled, *learned
        if (verdict := self._verdicts.get(key)) is None:
            verdict = self._verdicts[key] = self._examine(variables, learned, is_labelled)
        return verdict

    def _examine(
        self, variables: dict[str, Any], learned: Sequence[int], is_labelled: bool
    ) -> Verdict:
        losses = find_losses(self.template, variables)
        for loss in losses:
            # Templates leave out the reasoning of earlier turns by design.
            is_design = loss.kind == "reasoning" and loss.message not in learned[-1:]
            if loss.kind not in self._drop and not is_design:
                raise refusal(self._name, loss)
        marked = Marked(variables)
        if emptied := {loss.message for loss in losses if loss.kind != "reasoning"}:
            with contextlib.suppress(InputError):
                text = self.template.render(marked.variables)
                emptied -= {each.message for each in marked.marks if each.text in text}
        learned = tuple(index for index in learned if index not in emptied)
        if is_labelled:
            self.labeller.check(marked, learned)
        return Verdict(learned, tuple({_COUNTS[loss.kind] for loss in losses}))

    @lazy
    def labeller(self) -> Labeller:
        return Labeller(self.template, self._name, self._variables, self._needs_parts)

    @lazy
    def _tool_roles(self) -> set[str]:
        """The names for a tool's result that the template knows. Any other becomes `tool`."""
        before = [_ASKED, _ASKED | {"role": "assistant"}]
        return {
            "tool",
            *(role for role in TOOL_ROLES if self._shows(role, before, self._needs_parts)),
        }

    def _shows(self, role: str, before: Messages, as_parts: bool) -> bool:
        messages = [*before, {"role": role, "content": mark(0)}]
        messages = [for_a_template(each, 0, as_parts, as_parts) for each in messages]
        return self.template.shows(self._variables | {"messages": messages}, mark(0))
