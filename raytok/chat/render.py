"""Renders chat templates to the text that transformers renders."""

import copy
import secrets
from typing import Any

from raytok.chat.request import Chat
from raytok.errors import InputError
from raytok.loading.spec import Spec

Messages = list[dict[str, Any]]

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
# The space shows whether the template trims the message.
_CONTINUE_HERE = f"HERE{secrets.token_hex(8)} "


def render(spec: Spec, chat: Chat, variables: dict[str, Any]) -> str:
    """`variables` are the chat's own, or a sanitised copy of them."""
    from raytok.chat.jinja.environment import compile_template  # Jinja is slow to import

    template = compile_template(chat.source(spec), spec.name)
    messages = for_template(variables["messages"])
    if chat.continued_field:
        messages[-1] = _mark_end(messages[-1], chat.continued_field)
    try:
        text = template.render(context_of(spec, variables, messages))
    except Exception as error:  # a template is a program, and can raise anything
        if all(message.get("content", "") is not None for message in messages):
            raise refusal(spec, error) from None
        # Some templates ask whether the content is None, and others only whether there is any.
        return render(spec, chat, variables | {"messages": _without_nulls(variables["messages"])})
    if not chat.continued_field:
        return text
    head, found, tail = text.rpartition(_CONTINUE_HERE.strip())
    if not found:
        raise InputError(f"the template leaves out the {chat.continued_field!r} to be continued")
    return head if tail.startswith(" ") else head.rstrip()


def context_of(spec: Spec, variables: dict[str, Any], messages: Messages) -> dict[str, Any]:
    return {"documents": None, **spec.named_tokens, **variables, "messages": messages}


def refusal(spec: Spec, error: Exception) -> InputError:
    return InputError(f"the chat template of {spec.name} refuses this chat: {error}")


def for_template(messages: Messages) -> Messages:
    """A key whose value is None counts as absent, unless it is the content. And templates and
    clients have three names for a message's reasoning."""
    prepared = []
    for message in messages:
        if len(message) > 2 or "content" not in message:
            if None in message.values():
                message = {k: v for k, v in message.items() if v is not None or k == "content"}
            for field in REASONING_FIELDS:
                if field in message:
                    reasoning = message[field]
                    message = {"thinking": reasoning, **message, "reasoning_content": reasoning}
                    break
        prepared.append(message)
    return prepared


def _without_nulls(messages: Messages) -> Messages:
    return [{key: value for key, value in m.items() if value is not None} for m in messages]


def _mark_end(message: dict[str, Any], field: str) -> dict[str, Any]:
    message, value = copy.deepcopy(message), message.get(field)
    if isinstance(value, str):
        for alias in REASONING_FIELDS if field in REASONING_FIELDS else [field]:
            if message.get(alias) == value:
                message[alias] += _CONTINUE_HERE
        return message
    for block in reversed(message[field] if isinstance(value, list | tuple) else []):
        if isinstance(block, dict) and isinstance(block.get("text"), str):
            block["text"] += _CONTINUE_HERE
            return message
    raise InputError(f"the final message has no text in {field!r} to continue")
