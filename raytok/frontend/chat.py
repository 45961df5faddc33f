"""Renders chat templates to the text that transformers renders."""

import copy
import secrets
from typing import Any

from raytok.errors import InputError, LoadError
from raytok.frontend.request import Chat
from raytok.loading.spec import Spec

_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
# The space shows whether the template trims the message.
_CONTINUE_HERE = f"HERE{secrets.token_hex(8)} "


def render(spec: Spec, chat: Chat, variables: dict[str, Any]) -> str:
    """`variables` are the chat's own, or a sanitised copy of them."""
    from raytok.frontend.templates import compile_template  # Jinja is slow to import

    template = compile_template(_choose_template(spec, chat), spec.name)
    messages = [_with_reasoning_aliases(message) for message in variables["messages"]]
    if chat.continued_field:
        messages[-1] = _mark_end(messages[-1], chat.continued_field)
    try:
        text = template.render(
            {"documents": None, **spec.named_tokens, **variables, "messages": messages}
        )
    except Exception as error:  # a template is a program, and can raise anything
        raise InputError(f"the chat template of {spec.name} refuses this chat: {error}") from None
    if not chat.continued_field:
        return text
    head, found, tail = text.rpartition(_CONTINUE_HERE.strip())
    if not found:
        raise InputError(f"the template leaves out the {chat.continued_field!r} to be continued")
    return head if tail.startswith(" ") else head.rstrip()


def _choose_template(spec: Spec, chat: Chat) -> str:
    templates, wanted = spec.chat_templates, chat.template
    if wanted is None:
        uses_tools = chat.variables["tools"] is not None and "tool_use" in templates
        wanted = "tool_use" if uses_tools else "default"
    if wanted in templates:
        return templates[wanted]
    if "{" in wanted:
        return wanted
    raise LoadError(
        f"{spec.name} has no chat template called {wanted!r} (it has {list(templates) or 'none'}); "
        "pass a name or a template's text as chat_template"
    )


def _with_reasoning_aliases(message: dict[str, Any]) -> dict[str, Any]:
    """Templates and clients have three names for a message's reasoning."""
    for field in _REASONING_FIELDS:
        if (reasoning := message.get(field)) is not None:
            return {"thinking": reasoning} | message | {"reasoning_content": reasoning}
    return message


def _mark_end(message: dict[str, Any], field: str) -> dict[str, Any]:
    message, value = copy.deepcopy(message), message.get(field)
    if isinstance(value, str):
        for alias in _REASONING_FIELDS if field in _REASONING_FIELDS else [field]:
            if message.get(alias) == value:
                message[alias] += _CONTINUE_HERE
        return message
    for block in reversed(message[field] if isinstance(value, list) else []):
        if isinstance(block, dict) and isinstance(block.get("text"), str):
            block["text"] += _CONTINUE_HERE
            return message
    raise InputError(f"the final message has no text in {field!r} to continue")
