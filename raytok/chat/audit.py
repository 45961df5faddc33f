"""Finds what a template leaves out of a chat, by rendering a marked copy of it.

A template treats chats of one shape alike, so that is done once for each shape. Requests and
training rows are both checked here.
"""

import contextlib
import math
import re
from collections.abc import Hashable
from functools import lru_cache
from itertools import compress, pairwise
from typing import Any

from raytok.chat.drops import Loss, refusal
from raytok.chat.marks import THINK_END, Marked, is_parts, mark, properties_of, text_of
from raytok.chat.template import MAX_TEMPLATES, Template
from raytok.errors import InputError

MAX_REMEMBERED_SHAPES = 4096
MAX_KINDS_OF_PART = 32
"""By role and type. Checking one may take a render."""
MAX_EXACT_MESSAGES = 32
"""A longer request is known by which shapes of message follow which, so that a conversation is not
rendered twice each time that it grows."""


def find_losses(template: Template, variables: dict[str, Any]) -> list[Loss]:
    marked = Marked(variables)
    try:
        text = template.render(marked.variables)
    except InputError:
        template.render(variables)  # which most likely fails too, and says why
        return [Loss("messages", None, "what cannot be checked, as it fails on altered text")]
    found = set(re.findall(mark(r"y\d+"), text.lower()))
    losses = [Loss(*each[1:]) for each in marked.marks if each.text not in found]
    return list(dict.fromkeys(losses + _lost_parts(template, variables)))


def _lost_parts(template: Template, variables: dict[str, Any]) -> list[Loss]:
    """Parts are lost if they are printed as Python. An image has no text to mark: it is lost if the
    chat reads the same without it."""
    losses, messages = [], variables["messages"]
    alike = {
        (message["role"], _part_shape(part)): (index, number)
        for index, message in reversed(list(enumerate(messages)))
        if is_parts(message.get("content"))
        for number, part in enumerate(message["content"])
    }
    if len(alike) > MAX_KINDS_OF_PART:
        raise InputError(f"the chat has more than {MAX_KINDS_OF_PART} kinds of content part")
    text = template.render(variables) if alike else ""
    for index, number in sorted(alike.values()):
        parts, place = messages[index]["content"], f"messages[{index}].content"
        if str(parts) in text:
            losses.append(Loss("messages", index, f"the parts of {place}, but as Python's text"))
        elif text_of(parts[number]) is None and "thinking" not in parts[number]:
            without = messages[index] | {"content": [*parts[:number], *parts[number + 1 :]]}
            others = [*messages[:index], without, *messages[index + 1 :]]
            if template.shows(variables | {"messages": others}, text):
                losses.append(Loss("messages", index, f"{place}[{number}], which is not text"))
    return losses


class Audit:
    """Of the requests that one template gets."""

    def __init__(self, template: Template) -> None:
        self._template = template
        self._findings: dict[object, tuple[bool, frozenset[str]]] = {}
        """By shape: whether parts must be joined into text, and the kinds that are lost."""

    def needs_text(self, variables: dict[str, Any], drop: frozenset[str]) -> bool:
        """Whether parts must be joined for the template. Refuses a chat that would lose more."""
        joins, kinds = self._findings.get(
            shape := shape_of(variables, MAX_EXACT_MESSAGES), (False, None)
        )
        if kinds is None or not kinds <= drop:
            joins, losses = self._examine(variables)
            if len(self._findings) >= MAX_REMEMBERED_SHAPES:
                self._findings.clear()
            self._findings[shape] = joins, frozenset(loss.kind for loss in losses)
            for loss in losses:
                if loss.kind not in drop:
                    raise refusal(self._template.name, loss)
        return joins

    def _examine(self, variables: dict[str, Any]) -> tuple[bool, list[Loss]]:
        as_text, not_text = with_parts_joined(variables)
        if as_text == variables:
            return False, self._losses(variables)
        try:
            if not (losses := self._losses(variables)):
                return False, []
        except InputError:
            return True, not_text + self._losses(as_text)
        with contextlib.suppress(InputError):
            others = not_text + self._losses(as_text)
            if len(others) < len(losses) or any("Python" in loss.name for loss in losses):
                return True, others
        return False, losses

    def _losses(self, variables: dict[str, Any]) -> list[Loss]:
        """Templates leave out the reasoning of earlier turns by design."""
        latest = None if variables["add_generation_prompt"] else len(variables["messages"]) - 1
        losses = find_losses(self._template, variables)
        return [loss for loss in losses if loss.kind != "reasoning" or loss.message == latest]


audit_of = lru_cache(MAX_TEMPLATES)(Audit)


def with_parts_joined(variables: dict[str, Any]) -> tuple[dict[str, Any], list[Loss]]:
    """With one text in place of each list of parts, and the parts that have none."""
    messages, losses = list(variables["messages"]), []
    for index, message in enumerate(messages):
        if type(parts := message.get("content")) is not str and is_parts(parts):
            texts = list(map(text_of, parts))
            messages[index] = message | {"content": "\n".join(filter(None, texts))}
            if None in texts:
                name = f"messages[{index}].content[{texts.index(None)}], which is not text"
                losses.append(Loss("messages", index, name))
    return variables | {"messages": messages}, losses


def shape_of(variables: dict[str, Any], max_exact_messages: float = math.inf) -> Hashable:
    """This runs for every chat, so the usual message is known by its role alone."""
    shapes: list[Hashable] = []
    for message in variables["messages"]:
        role, text = message["role"], message.get("content")
        if (
            type(text) is not str
            or text.isspace()
            or (role == "assistant" and "<" in text and THINK_END in text)
        ):
            shapes.append(_shape(message))
        elif text and len(message) == 2:
            shapes.append(role)
        else:
            calls = message.get("tool_calls")
            calls = map(_call_shape, calls) if type(calls) is list else ()
            shapes.append((role, *compress(message, message.values()), *calls))
    if (count := len(shapes)) > max_exact_messages:
        instructions = shapes.count("system") + shapes.count("developer")
        pairs = frozenset(pairwise(shapes))
        shapes = [*shapes[:2], pairs, instructions, count.bit_length(), *shapes[-3:]]
    if type(tools := variables["tools"]) is list:
        shapes += map(_tool_shape, tools)
    return *shapes, *variables, *map(bool, variables.values()), tools is None


def _shape(message: dict[str, Any]) -> Hashable:
    content: Any = message.get("content") or None
    if type(content) is str:
        content = tuple(not text.strip() for text in content.split(THINK_END, 3))
    elif content:
        content = tuple(map(_part_shape, content)) if is_parts(content) else type(content)
    calls = message.get("tool_calls")
    calls = tuple(map(_call_shape, calls)) if type(calls) is list else None
    return message["role"], content, calls, *compress(message, message.values())


def _part_shape(part: Any) -> Hashable:
    text = text_of(part) or ""
    return isinstance(part, str) or str(part.get("type")), not text.strip(), THINK_END in text


def _call_shape(call: Any) -> Hashable:
    if type(call) is dict and type(function := call.get("function", call)) is dict:
        return function is call, type(arguments := function.get("arguments")) is dict, not arguments
    return None


def _tool_shape(tool: Any) -> Hashable:
    if type(tool) is dict and type(function := tool.get("function", tool)) is dict:
        described = (
            type(p) is dict and "description" in p for p in properties_of(function).values()
        )
        return function is tool, not function.get("description"), max(described, default=None)
    return None
