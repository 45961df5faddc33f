"""Reads an OpenAI-style chat or completion request into the prompts that vLLM makes of it."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

from raytok.chat.messages import convert_chat, convert_tool
from raytok.chat.plain import plain
from raytok.chat.request import CHAT_OPTIONS, Chat, Prompt, template_source
from raytok.engines.options import EncodeOptions
from raytok.errors import InputError
from raytok.loading.spec import Spec
from raytok.tokens import as_ids

logger = logging.getLogger("raytok")

Body = Mapping[str, Any]

_TYPE_NAMES = {bool: "boolean", int: "integer", str: "string", list: "list", dict: "dictionary"}
_OVERRULED = ("add_generation_prompt", "continue_final_message")
_RESERVED = {*CHAT_OPTIONS} - {"tools", *_OVERRULED}


def field(body: Body, name: str, kind: type, default: Any = None) -> Any:
    """Null is the default, as is a field that is not there."""
    if (value := body.get(name)) is None:
        return default
    if not isinstance(value, kind) or (kind is int and isinstance(value, bool)):
        raise InputError(f"{name}: Input should be a valid {_TYPE_NAMES[kind]}")
    return value


def read_one(spec: Spec, body: Any) -> Prompt | Chat:
    """For a caller in Python, whose request may hold any objects."""
    if isinstance(body, Mapping) and body.get("messages") is not None:
        body = plain(dict(body))
    prompts = read(spec, body, spec.model_max_length)
    if len(prompts) != 1:
        raise InputError(f"the request has {len(prompts)} prompts; send one at a time")
    return prompts[0]


def read(spec: Spec, body: Any, max_model_len: int | None) -> list[Prompt | Chat]:
    """A chat must be made of JSON's types already."""
    if not isinstance(body, Mapping):
        raise InputError("body: Input should be a valid dictionary")
    if (body.get("prompt") is None) == (body.get("messages") is None):
        raise InputError('expected either "prompt" or "messages"')
    is_chat = body.get("prompt") is None
    adds = field(body, "add_special_tokens", bool, not is_chat)  # on top of a template's own
    options = EncodeOptions.of(spec, adds, field(body, "split_special_tokens", bool, False))
    prompts: list[Prompt | Chat] = []
    if not is_chat:
        prompts += [Prompt.of(prompt, options) for prompt in _completion_prompts(body)]
    elif (ids := field(body, "kv_transfer_params", dict, {}).get("prompt_token_ids")) and not (
        body.get("echo") or body.get("return_prompt_text")
    ):
        return [Prompt.of(as_ids(ids), options)]  # a prefill node has tokenized it
    else:
        prompts.append(_chat(spec, body, options))
    length, side = field(body, "truncate_prompt_tokens", int), field(body, "truncation_side", str)
    if length is None:
        return prompts
    if length == -1 and max_model_len:
        length = max_model_len - 1
    if length < 0 or side not in (None, "left", "right"):
        raise InputError(
            "truncate_prompt_tokens must be a count, or -1 if the model's length is known, and "
            "truncation_side must be left or right"
        )
    return [_truncated(prompt, length, side) for prompt in prompts]


def _completion_prompts(body: Body) -> list[Any]:
    if body.get("suffix") is not None:
        raise InputError("vLLM takes no suffix")
    match prompt := body["prompt"]:
        case str():
            return [prompt]
        case [str(), *_] if all(isinstance(item, str) for item in prompt):
            return list(prompt)
        case [list(), *_]:
            return list(map(as_ids, prompt))
        case [_, *_]:
            return [as_ids(prompt)]
    raise InputError("prompt: Input should be a valid string, token ids, or a list of either")


def _chat(spec: Spec, body: Body, options: EncodeOptions) -> Chat:
    from raytok.chat.jinja.content_format import takes_parts  # Jinja is slow to import

    is_continued = field(body, "continue_final_message", bool, False)
    prompts_generation = field(body, "add_generation_prompt", bool, not is_continued)
    if is_continued and prompts_generation:
        raise InputError("continue_final_message and add_generation_prompt cannot both be true")
    if spec.own_renderer:
        _warn_of_own_renderer(spec.name, spec.own_renderer)
    variables, template = _variables(body), field(body, "chat_template", str) or None
    source = template_source(spec, template, variables["tools"] is not None)
    messages = convert_chat(body["messages"], source, takes_parts(source, spec.name))
    return Chat(
        variables | {"messages": messages, "add_generation_prompt": prompts_generation},
        template,
        "content" if is_continued else None,
        field(body, "sanitize_control_tokens", bool, False),
        options,
        brings_own_bos=False,
    )


def _variables(body: Body) -> dict[str, Any]:
    given = field(body, "chat_template_kwargs", dict, {})
    if taken := given.keys() & _RESERVED:
        raise InputError(f"chat_template_kwargs cannot set {min(taken)}")
    tools, effort = _objects(body, "tools"), field(body, "reasoning_effort", str)
    own = {"documents": _objects(body, "documents"), "reasoning_effort": effort}
    if effort is not None and "enable_thinking" not in given:
        own["enable_thinking"] = effort != "none"
    variables = {"tools": list(map(convert_tool, tools)) if tools else None}
    for layer in (given, own):
        variables |= {
            name: value
            for name, value in layer.items()
            if value not in (None, "auto") and name not in _OVERRULED
        }
    return variables


def _objects(body: Body, name: str) -> Any:
    values = field(body, name, list)
    if not all(isinstance(value, dict) for value in values or ()):
        raise InputError(f"{name}: Input should be a list of dictionaries")
    return values


def _truncated(prompt: Prompt | Chat, length: int, side: Any) -> Prompt | Chat:
    """With no side, it is the left, and added special tokens stay. A side cuts them too."""
    options = prompt.options._replace(max_length=length, truncation_side=side or "left")
    added = len(options.before + options.after)
    if isinstance(prompt, Prompt) and side:
        parts = [*filter(None, [options.before]), *prompt.parts, *filter(None, [options.after])]
        prompt = Prompt.of(parts, options._replace(before=(), after=()))
        return prompt._replace(spares_bos=False)
    if added and (side or length < added):
        raise InputError("this truncation would cut the tokens that add_special_tokens adds")
    if isinstance(prompt, Prompt):
        return prompt._replace(options=options, spares_bos=False)
    return replace(prompt, options=options)


@lru_cache(64)
def _warn_of_own_renderer(tokenizer_name: str, renderer: str) -> None:
    logger.warning(
        f"{tokenizer_name}: vLLM renders this model's chats with {renderer}, and raytok with the "
        "chat template, so the ids may differ"
    )
