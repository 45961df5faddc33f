"""Writes the bodies of vLLM's replies."""

import secrets
from collections.abc import Callable
from typing import Any

import numpy as np
import orjson
from msgspec import Struct

from raytok.chat.openai import checked
from raytok.errors import InputError
from raytok.loading.reference import Reference
from raytok.tokens import TokenIds

DEFAULT_COMPLETION_TOKENS = 16
_IDS_PER_SLICE = 1 << 16  # no call that holds the GIL gets more
_SAMPLING_FIELDS = (
    *("n", "presence_penalty", "frequency_penalty", "repetition_penalty", "temperature", "top_p"),
    *("top_k", "min_p", "seed", "stop", "stop_token_ids", "ignore_eos", "min_tokens"),
    *("prompt_logprobs", "skip_special_tokens", "spaces_between_special_tokens", "logit_bias"),
    *("include_stop_str_in_output", "bad_words", "allowed_token_ids", "structured_outputs"),
    "thinking_token_budget",
)
_DELTA, _FINAL_ONLY = 1, 2


class _Generation(Struct):
    """The fields of a request that are read here, and not just passed on."""

    request_id: str | None = None
    stream: bool | None = None
    priority: int | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    top_logprobs: int | None = None
    response_format: dict[str, Any] | None = None


def tokens(
    rows: list[TokenIds],
    types: list[TokenIds],
    is_list: bool,
    max_model_len: int | None,
    spellings: Reference | None,
) -> bytes:
    """For a list of prompts, each field but `max_model_len` is a list too. Pairs have `types`."""

    def strings(part: TokenIds) -> list[str]:
        return list(map(spellings.token_text, part)) if spellings else []

    def field(items: list[bytes]) -> bytes:
        return b"[%b]" % b",".join(items) if is_list else items[0]

    def arrays(given: list[TokenIds], convert: Any = np.ascontiguousarray) -> bytes:
        return field([_json_array(ids, convert) for ids in given])

    return b'{"count":%b,"max_model_len":%b,"tokens":%b,"token_strs":%b%b}' % (
        field([b"%d" % len(ids) for ids in rows]),
        orjson.dumps(max_model_len),
        arrays(rows),
        arrays(rows, strings) if spellings else b"null",
        b',"token_type_ids":' + arrays(types) if types else b"",
    )


def generate_requests(
    body: dict[str, Any], rows: list[TokenIds], max_model_len: int | None, request_id: str | None
) -> bytes:
    """What vLLM's `/inference/v1/generate` takes: one for a chat, and a list for completions."""
    is_chat = body.get("messages") is not None
    given = checked(body, _Generation)
    name, streams = request_id or given.request_id or secrets.token_hex(8), bool(given.stream)
    requests = [
        {
            "request_id": f"{'chat' * is_chat}cmpl-{name}" + f"-{index}" * (len(rows) > 1),
            "token_ids": orjson.Fragment(_json_array(ids, np.ascontiguousarray)),
            "features": None,
            "sampling_params": _sampling(body, given, is_chat, _room(len(ids), max_model_len)),
            "model": body.get("model"),
            "stream": streams,
            "stream_options": body.get("stream_options") if streams else None,
            "priority": given.priority or 0,
            **{name: body.get(name) for name in ("cache_salt", "kv_transfer_params")},
        }
        for index, ids in enumerate(rows)
    ]
    try:
        return orjson.dumps(requests[0] if is_chat else requests)
    except orjson.JSONEncodeError as error:
        raise InputError(f"a sampling parameter is out of range: {error}") from None


def _room(prompt_tokens: int, max_model_len: int | None) -> int | None:
    if not prompt_tokens:
        raise InputError("the prompt has no tokens")
    if max_model_len and prompt_tokens >= max_model_len:
        raise InputError(
            f"the prompt has {prompt_tokens} tokens, and the model's maximum context length is "
            f"{max_model_len}; shorten it, or pass truncate_prompt_tokens"
        )
    return max_model_len and max_model_len - prompt_tokens


def _sampling(
    body: dict[str, Any], given: _Generation, is_chat: bool, room: int | None
) -> dict[str, Any]:
    """Only what the request sets. The model's own defaults are the engine's to apply."""
    if body.get("use_beam_search"):
        raise InputError("use_beam_search cannot be rendered")
    if body.get("tool_choice") not in (None, "auto", "none"):
        raise InputError(
            "this route cannot enforce that tool_choice; use auto, with structured_outputs"
        )
    sampling = {name: body[name] for name in _SAMPLING_FIELDS if body.get(name) is not None}
    if isinstance(sampling.get("stop"), str):
        sampling["stop"] = [sampling["stop"]]
    wanted = (
        given.max_completion_tokens,
        given.max_tokens,
        None if is_chat else DEFAULT_COMPLETION_TOKENS,
    )
    limits = next((each for each in wanted if each is not None), None), room
    sampling["max_tokens"] = min((limit for limit in limits if limit is not None), default=None)
    if not is_chat and body.get("logprobs") is not None:
        sampling["logprobs"] = body["logprobs"]
    elif body.get("logprobs"):
        sampling["logprobs"] = given.top_logprobs or 0
    match given.response_format:
        case {"type": "json_object"}:
            sampling["structured_outputs"] = {"json_object": True}
        case {"type": "json_schema", "json_schema": {"schema": schema}}:
            sampling["structured_outputs"] = {"json": schema}
        case None | {"type": "text"}:
            pass
        case other:
            raise InputError(f"the response_format {other!r:.60} cannot be rendered")
    return sampling | {"output_kind": _DELTA if body.get("stream") else _FINAL_ONLY}


def models(lengths: dict[str, int | None], created: int) -> bytes:
    common = {"object": "model", "created": created, "owned_by": "raytok", "parent": None}
    cards = [
        {"id": name, **common, "root": name, "max_model_len": n} for name, n in lengths.items()
    ]
    return orjson.dumps({"object": "list", "data": cards})


def _json_array(ids: TokenIds, convert: Callable[[TokenIds], object]) -> bytes:
    if len(ids) <= _IDS_PER_SLICE:
        return orjson.dumps(convert(ids), option=orjson.OPT_SERIALIZE_NUMPY)
    slices = (ids[start : start + _IDS_PER_SLICE] for start in range(0, len(ids), _IDS_PER_SLICE))
    return b"[%b]" % b",".join(memoryview(_json_array(part, convert))[1:-1] for part in slices)
