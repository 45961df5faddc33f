"""Checks that all that a chat says reaches its render. Every chat, of any caller, is checked here.

The chat is marked as it was read, and only then fitted to the template and rendered. So a mark is
missing whichever of the two has lost its text. That is done once for each shape of chat.
"""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from operator import is_

from raytok.chat.drops import Cause, Loss, Policy
from raytok.chat.fitting import Fit, unchanged
from raytok.chat.habits import Habits
from raytok.chat.marks import PRINTED, Marked, kind_of, mark
from raytok.chat.media import Placeholder, placeholder_of
from raytok.chat.memo import Memo
from raytok.chat.message import MEDIA, Variables, is_parts, looks_like_parts
from raytok.chat.shapes import part_shape, shape_of
from raytok.chat.tags import TAG
from raytok.chat.template import MAX_TEMPLATES
from raytok.errors import InputError

MAX_KINDS_OF_PART = 32
"""By role and type. Checking one may take a render."""
MAX_EXACT_MESSAGES = 32
"""A longer request is known by a rougher shape, so that a conversation is not rendered twice each
time that it grows."""


@dataclass(frozen=True, eq=False)
class Finding:
    """What happens to chats of one shape. They all get the same object, which can be a key."""

    fit: Fit
    losses: list[Loss]
    placeholders: frozenset[Placeholder] = frozenset()
    """What the template writes for the chat's images and other media."""


def check(
    habits: Habits,
    variables: Variables,
    fits: Sequence[Fit],
    policy: Policy,
    *,
    answer: int | None = None,
    first: int = 0,
    name: str = "",
) -> Finding:
    """Chooses among the fits, and refuses the chat if it loses more than the policy allows.

    `answer` is the index of the one message whose reasoning must be kept. `first` is as in
    `Marked`. `name` is what an error calls the template.
    """
    max_exact = math.inf if policy.is_for_training or first else MAX_EXACT_MESSAGES
    from_end = None if answer is None else len(variables["messages"]) - answer
    key: Hashable = shape_of(variables, habits.template, max_exact), fits, from_end, first
    finding = _findings_of(habits).get(key, _best, habits, variables, fits, answer, first)
    if finding.losses and not all(map(policy.allows, finding.losses)):
        if len(variables["messages"]) > max_exact:  # the indices may be another chat's
            finding = _best(habits, variables, fits, answer, first)
        policy.enforce(finding.losses, name or habits.template.name)
    return finding


@lru_cache(MAX_TEMPLATES)
def _findings_of(habits: Habits) -> Memo[Finding]:
    return Memo()


def _best(
    habits: Habits, variables: Variables, fits: Sequence[Fit], answer: int | None, first: int
) -> Finding:
    """Returns the first of the fits that lose least."""
    findings, tried, refusal = [], [], None
    for fit in fits:
        fitted = fit(variables, habits)
        if fitted in tried:
            continue
        tried.append(fitted)
        try:
            findings.append(_Comparison(habits, variables, fit, first).finding(answer))
        except InputError as error:
            refusal = error
            continue
        if all(map(is_, fitted["messages"], variables["messages"])):  # so later chats can skip it
            findings[-1] = replace(findings[-1], fit=unchanged)
        if _harm(findings[-1]) == (0, 0):
            break
    if refusal and not findings:
        raise refusal
    return min(findings, key=_harm)


def _harm(finding: Finding) -> tuple[int, int]:
    causes = Counter(loss.cause for loss in finding.losses)
    return causes[Cause.PRINTED], causes[Cause.LEFT_OUT]


class _Comparison:
    """Compares one chat with its render under one fit."""

    def __init__(self, habits: Habits, variables: Variables, fit: Fit, first: int) -> None:
        self._habits, self._variables, self._fit, self._first = habits, variables, fit, first
        self._marked = Marked(variables, first)
        self._placeholders: set[Placeholder] = set()

    def finding(self, answer: int | None) -> Finding:
        try:
            text, printed = self._render(self._marked.variables)
        except InputError:
            self._render(self._variables)  # which most likely fails too, and says why
            unchecked = Loss("messages", "what cannot be checked, as it fails on altered text")
            return Finding(self._fit, [unchecked])
        losses = printed + self._wordless(text)
        own = enumerate(self._variables["messages"][self._first :])
        earlier = {i for i, message in own if message["role"] == "assistant" and i != answer}
        for loss in self._marked.missing_from(text):
            is_earlier = loss.kind == "reasoning" and loss.message in earlier
            losses.append(loss._replace(cause=Cause.EARLIER) if is_earlier else loss)
        return Finding(self._fit, losses, frozenset(self._placeholders))

    def _render(self, variables: Variables) -> tuple[str, list[Loss]]:
        """Also returns the lists of parts that the template writes out as JSON or as Python."""
        fitted = self._fit(variables, self._habits)
        messages, signs = list(fitted["messages"]), {}
        for index, message in enumerate(messages[self._first :]):
            content = message.get("content")
            if is_parts(content, message["role"]):
                signs[index] = mark(f"p{index}")
                parts = [part | {PRINTED: signs[index]} for part in content]
                messages[self._first + index] = message | {"content": parts}
            elif content and looks_like_parts(content):  # a tool's data, which may be JSON
                signs[index] = str(content)
        text = self._habits.template.render(fitted | {"messages": messages})
        name = "the parts of messages[{}].content, but for a printed list of them"
        printed = (index for index, sign in signs.items() if sign in text)
        return text, [Loss("messages", name.format(i), i, Cause.PRINTED) for i in printed]

    def _wordless(self, text: str) -> list[Loss]:
        """An image or a number takes no mark. It is lost if the render is the same without it."""
        alike: dict[Hashable, tuple[int, int | None]] = {}
        for index, message in enumerate(self._marked.variables["messages"][self._first :]):
            content, role = message.get("content"), message["role"]
            if is_parts(content, role):
                for number, part in enumerate(content or ()):
                    alike.setdefault((role, part_shape(part)), (index, number))
            elif not isinstance(content, str | None):
                alike.setdefault((role, type(content).__name__), (index, None))
        if len(alike) > MAX_KINDS_OF_PART:
            raise InputError(f"the chat has more than {MAX_KINDS_OF_PART} kinds of content part")
        return list(filter(None, (self._lost(text, *place) for place in alike.values())))

    def _lost(self, text: str, index: int, number: int | None) -> Loss | None:
        """`number` is that of a part, or None for a content that is data."""
        messages = list(self._marked.variables["messages"])
        message, place = messages[self._first + index], f"messages[{index}].content"
        content, medium = message["content"], None
        if number is None:
            if content in ({}, []) or (type(content) is list and {*map(type, content)} == {str}):
                return None
            loss, rest = Loss(kind_of(message["role"]), f"{place}, which is not text", index), ""
        else:
            if content[number]["type"] in ("text", "thinking"):
                return None
            medium = MEDIA.get(str(content[number]["type"]))
            loss = Loss("messages", f"{place}[{number}], which is not text", index)
            rest = [*content[:number], *content[number + 1 :]]  # type: ignore[assignment]
        messages[self._first + index] = message | {"content": rest}
        try:
            without, _ = self._render(self._marked.variables | {"messages": messages})
        except InputError:
            without = ""
        if medium is None:
            return loss if without == text else None
        added = Counter(TAG.findall(text)) - Counter(TAG.findall(without))
        placeholder = placeholder_of(medium, added)
        if placeholder is None:
            return loss
        self._placeholders.add(placeholder)
        return None
