"""Reads the bodies of vLLM's requests, and makes raytok's requests of them."""

import re
from typing import Any

import numpy as np
import orjson

from raytok.chat import openai
from raytok.chat.plain import MAX_CHAT_ITEMS, MAX_NESTING
from raytok.chat.request import Chat, Prompt
from raytok.data.json_text import parse_json
from raytok.errors import InputError
from raytok.loading.spec import Spec
from raytok.server.limits import Limits
from raytok.tokens import Ids, as_ids

_BRACKETS_ONLY = bytes(set(range(256)) - set(b'[]{}"'))
_ESCAPE, _STRING = re.compile(rb'\\["\\]'), re.compile(rb'"[^"]*"')
_MAX_PARSED_FIRST_BYTES = 2 * MAX_CHAT_ITEMS
"""A shorter document cannot have too many arrays and objects."""
_CONTAINERS = frozenset({dict, list})


def read_json(content: bytearray) -> dict[str, Any]:
    if is_large := len(content) > _MAX_PARSED_FIRST_BYTES:
        _check_brackets(content)
    try:
        body = orjson.loads(content)
    except orjson.JSONDecodeError as error:
        _check_brackets(content)  # orjson has a limit of its own
        raise InputError(f"the body is not JSON: {error}") from None
    if not isinstance(body, dict):
        raise InputError("body: Input should be a valid dictionary")
    if is_large and "messages" not in body:
        return body
    return dict(parse_json(content)) if _has_huge_numbers(body) else body


def _has_huge_numbers(body: dict[str, Any]) -> bool:
    """Those that may have lost digits. It checks the limits of a chat on the way."""
    level: list[Any] = [body]
    items, found = 0, False
    for _ in range(MAX_NESTING):
        values = [v for held in level for v in (held.values() if type(held) is dict else held)]
        if (items := items + len(values)) > MAX_CHAT_ITEMS and "messages" in body:
            raise InputError(f"the chat's lists and dicts have more than {MAX_CHAT_ITEMS} items")
        kinds = set(map(type, values))
        found |= float in kinds and any(type(v) is float and abs(v) >= 2**63 for v in values)
        if kinds.isdisjoint(_CONTAINERS):
            return found
        level = [value for value in values if type(value) in _CONTAINERS]
    raise _too_deep()


def _check_brackets(document: bytearray) -> None:
    """On the text, which is far quicker than parsing it."""
    if document.count(b"[") + document.count(b"{") <= MAX_NESTING:
        return
    brackets = _STRING.sub(b"", _ESCAPE.sub(b"", document).translate(None, _BRACKETS_ONLY))
    opens = np.isin(np.frombuffer(brackets, np.uint8), list(b"[{"))
    if np.count_nonzero(opens) > MAX_CHAT_ITEMS:
        raise InputError(f"the body has more than {MAX_CHAT_ITEMS} arrays and objects")
    depths = np.where(opens, np.int16(1), np.int16(-1)).cumsum(dtype=np.int16)
    if depths.max(initial=0) > MAX_NESTING:
        raise _too_deep()


def _too_deep() -> InputError:
    return InputError(f"the body is nested more than {MAX_NESTING} deep")


def as_prompts(
    body: dict[str, Any], nbytes: int, spec: Spec, limits: Limits
) -> list[Prompt | Chat]:
    template = openai.field(body, "chat_template", str)
    if template and template not in spec.chat_templates and not limits.trust_request_chat_template:
        raise InputError(
            "a request may bring a chat_template only with --trust-request-chat-template"
        )
    prompts = openai.read(spec, body, limits.model_length(spec))
    return [prompt.sized(nbytes) if isinstance(prompt, Chat) else prompt for prompt in prompts]


def listed_ids(body: dict[str, Any]) -> Ids:
    if "tokens" not in body:
        raise InputError("tokens: Field required")
    return as_ids(body["tokens"])


def raw_ids(content: bytearray) -> Ids:
    if len(content) % 4:
        raise InputError(f"the body has {len(content)} bytes, which is not a whole number of int32")
    return np.frombuffer(content, "<i4")
