"""Ends each text of a chat with a mark that no other text has, to see where a template puts it."""

import secrets
from typing import Any, NamedTuple

from raytok.chat.template import REASONING_FIELDS, Messages

_SECRET = secrets.token_hex(6)


class Marked(NamedTuple):
    messages: Messages
    marks: list[list[str]]
    """For each message: on its content, its reasoning and the names of its calls, if it has any."""


def mark(label: object) -> str:
    return f"m{_SECRET}x{label}x"


def with_marks(messages: Messages) -> Marked:
    marked = Marked([], [])
    for index, message in enumerate(messages):
        marks: list[str] = []

        def ended(text: Any, marks: list[str] = marks, index: int = index) -> Any:
            if not isinstance(text, str) or not text.strip():
                return text
            marks.append(mark(f"{index}y{len(marks)}"))
            return text + marks[-1]

        copy = message | {
            f: ended(message[f]) for f in ("content", *REASONING_FIELDS) if f in message
        }
        if isinstance(parts := message.get("content"), list):
            copy["content"] = [p | {"text": ended(p["text"])} if "text" in p else p for p in parts]
        if calls := message.get("tool_calls"):
            copy["tool_calls"] = [
                call
                | {"function": call["function"] | {"name": ended(call["function"].get("name"))}}
                if "function" in call
                else call | {"name": ended(call.get("name"))}
                for call in calls
            ]
        marked.messages.append(copy)
        marked.marks.append(marks)
    return marked
