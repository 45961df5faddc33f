"""Reads the bodies of vLLM's requests, and makes raytok's requests of them."""

import inspect
import re
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import orjson
from pydantic import BaseModel, ConfigDict, ValidationError

from raytok.engines.options import EncodeOptions
from raytok.errors import InputError, RaytokError
from raytok.frontend.chat import render
from raytok.frontend.request import MAX_CHAT_ITEMS, MAX_NESTING, Chat, Prompt
from raytok.loading.spec import Spec
from raytok.tokens import Ids, as_ids

Body = TypeVar("Body", bound=BaseModel)

_OPTIONS = inspect.signature(Chat.of).parameters.keys() - {"variables"} | {
    "cls",
    "add_special_tokens",
}
_BRACKETS_ONLY = bytes(set(range(256)) - set(b'[]{}"'))
_ESCAPE, _STRING = re.compile(rb'\\["\\]'), re.compile(rb'"[^"]*"')


class Tokenize(BaseModel):
    """As in vLLM, fields that are not known, such as `model`, are ignored."""

    model_config = ConfigDict(strict=True)

    prompt: str | None = None
    messages: list[dict[str, Any]] | None = None
    add_special_tokens: bool | None = None
    split_special_tokens: bool = False
    return_token_strs: bool | None = None

    tools: list[dict[str, Any]] | None = None
    documents: list[dict[str, Any]] | None = None
    reasoning_effort: str | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    sanitize_control_tokens: bool = False
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None


class _Detokenize(BaseModel):
    tokens: Any


def read_tokenize(content: bytearray) -> Tokenize:
    body = _read(Tokenize, content)
    if (body.prompt is None) == (body.messages is None):
        raise InputError('expected either "prompt" or "messages"')
    return body


def read_ids(content: bytearray, is_raw: bool) -> Ids:
    if not is_raw:
        return as_ids(_read(_Detokenize, content).tokens)
    if len(content) % 4:
        raise InputError(f"the body has {len(content)} bytes, which is not a whole number of int32")
    return np.frombuffer(content, "<i4")


def _read(model: type[Body], content: bytearray) -> Body:
    try:
        _check_brackets(content)
        return model.model_validate(orjson.loads(content))
    except orjson.JSONDecodeError as error:
        raise InputError(f"the body is not JSON: {error}") from None
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        raise InputError(f"{'.'.join(map(str, first['loc'])) or 'body'}: {first['msg']}") from None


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
        raise InputError(f"the body is nested more than {MAX_NESTING} deep")


def as_prompt(body: Tokenize, spec: Spec, trusts_templates: bool) -> Prompt | Chat:
    if body.prompt is None:
        return _as_chat(body, spec, trusts_templates)
    adds = body.add_special_tokens is not False
    return Prompt.of(body.prompt, EncodeOptions.of(spec, adds, body.split_special_tokens))


def _as_chat(body: Tokenize, spec: Spec, trusts_templates: bool) -> Chat:
    template, variables = body.chat_template, dict(body.chat_template_kwargs or {})
    if template is not None and template not in spec.chat_templates and not trusts_templates:
        raise InputError(
            "a request may bring a chat_template only with --trust-request-chat-template"
        )
    if taken := variables.keys() & _OPTIONS:
        raise InputError(f"chat_template_kwargs cannot set {min(taken)}")
    if body.continue_final_message and body.add_generation_prompt:
        raise InputError("continue_final_message and add_generation_prompt cannot both be true")
    if body.documents is not None:
        variables["documents"] = body.documents
    if effort := body.reasoning_effort:
        variables = {"enable_thinking": effort != "none"} | variables | {"reasoning_effort": effort}

    messages = body.messages or []
    has_parts = any(isinstance(message.get("content"), list) for message in messages)
    keeps_parts = has_parts and _takes_parts(spec, template)
    chat = Chat.of(
        spec,
        [_for_template(message, index, keeps_parts) for index, message in enumerate(messages)],
        body.tools,
        body.add_generation_prompt is not False,
        body.sanitize_control_tokens,
        continue_final_message=body.continue_final_message,
        chat_template=template,
        split_special_tokens=body.split_special_tokens,
        **variables,
    )
    if body.add_special_tokens:  # as in vLLM, on top of those that the template writes
        return replace(chat, options=EncodeOptions.of(spec, True, body.split_special_tokens))
    return chat


def _for_template(message: dict[str, Any], index: int, keeps_parts: bool) -> dict[str, Any]:
    """OpenAI's clients send nulls, lists of parts, and arguments as JSON text. Templates are
    written for strings and objects."""
    content = message.get("content")
    try:
        if isinstance(content, list):
            joined = "\n".join(part["text"] for part in content)
            content = content if keeps_parts else joined
        for call in message.get("tool_calls") or ():
            if isinstance(arguments := call["function"].get("arguments") or "{}", str):
                call["function"]["arguments"] = orjson.loads(arguments)
    except (AttributeError, KeyError, TypeError, ValueError):
        raise InputError(
            f"messages[{index}]: every part must be text, and every tool call a function whose "
            "arguments are JSON"
        ) from None
    if not isinstance(content, str | list | None):
        raise InputError(f"messages[{index}].content is neither text nor a list of parts")
    return message | {"content": content or ""}


def _takes_parts(spec: Spec, template: str | None) -> bool:
    """Whether the template renders a list of one part as it renders that part's text."""
    chats = [
        Chat.of(spec, [{"role": "user", "content": content}], chat_template=template)
        for content in ("text", [{"type": "text", "text": "text"}])
    ]
    try:
        return len({render(spec, chat, chat.variables) for chat in chats}) == 1
    except RaytokError:
        return False
