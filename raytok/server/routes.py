"""The routes. Work that grows with a request is done off the event loop, so `/health` is prompt."""

import asyncio
from collections.abc import Callable
from http import HTTPStatus
from typing import Any, TypeVar

import numpy as np
import orjson
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from ray.exceptions import RayError, RayTaskError
from starlette.exceptions import HTTPException

from raytok.engines.decoding import ReferenceDecoder
from raytok.errors import Overloaded, PoolError, RaytokError
from raytok.pool.pool import Pool
from raytok.server import bodies
from raytok.server.limits import Guard, Rules
from raytok.server.metrics import Metrics
from raytok.tokens import TokenIds

Result = TypeVar("Result")

RAW = "application/octet-stream"
MAX_ON_LOOP_BYTES = 16 * 1024
_IDS_PER_SLICE = 1 << 16  # no call that holds the GIL gets more


def make_app(pool: Pool, rules: Rules) -> FastAPI:
    app = FastAPI(openapi_url=None)
    guard, metrics, spec, reference = Guard(rules), Metrics(pool), pool._spec, pool._reference
    decoder = pool._async.local.decoder if pool._async.local else ReferenceDecoder(reference)
    reference.token_text(0)  # loading it holds the GIL, so not while requests wait
    guarded = APIRouter(dependencies=[Depends(guard.check_key)])
    max_model_len = rules.max_model_len or spec.model_max_length

    def check_size(nbytes: int) -> None:
        if nbytes > (limit := pool._fleet.settings.max_request_bytes):
            raise HTTPException(413, f"the request is over max_request_bytes={limit}")

    def send_chat(body: bodies.Tokenize) -> Any:
        chat = bodies.as_chat(body, spec, rules.trust_request_chat_template)
        return pool._dispatcher.send(chat, chat.nbytes, chat.landmarks())

    def describe(ids: TokenIds, with_strings: bool) -> bytes:
        def strings(part: TokenIds) -> list[str]:
            return list(map(reference.token_text, part))

        return b'{"count":%d,"max_model_len":%b,"tokens":%b,"token_strs":%b}' % (
            len(ids),
            orjson.dumps(max_model_len),
            _json_array(ids, np.ascontiguousarray),
            _json_array(ids, strings) if with_strings else b"null",
        )

    @guarded.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        async with guard.body(request) as content:
            check_size(size := len(content))
            body = await _call(size, bodies.read_tokenize, content)
            if body.prompt is None:
                ids = await (await _call(size, send_chat, body))
            else:
                ids = await pool.encode_async(
                    body.prompt,
                    add_special_tokens=body.add_special_tokens is not False,
                    split_special_tokens=body.split_special_tokens,
                )
            if RAW in request.headers.get("accept", ""):
                return Response(np.asarray(ids, "<i4").tobytes(), media_type=RAW)
            return _json(await _call(len(ids), describe, ids, bool(body.return_token_strs)))

    @guarded.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        async with guard.body(request) as content:
            is_raw = request.headers.get("content-type", "").startswith(RAW)
            ids = await _call(len(content), bodies.read_ids, content, is_raw)
            check_size(ids.nbytes)
            if ids.nbytes <= MAX_ON_LOOP_BYTES:
                text = decoder.decode(ids, False)
            else:
                text = await (await asyncio.to_thread(pool.decode, ids))
            return _json(orjson.dumps({"prompt": text}))

    @guarded.get("/metrics")
    async def prometheus() -> Response:
        return Response(await asyncio.to_thread(metrics.render), media_type=CONTENT_TYPE_LATEST)

    @app.get("/health")
    async def health() -> Response:
        if not (workers := sum(route.answering for route in pool._dispatcher.policy.usable)):
            raise PoolError("no worker is answering")
        return _json(orjson.dumps({"workers": workers}))

    app.include_router(guarded)
    for kind in (HTTPException, RaytokError, RayError):
        app.add_exception_handler(kind, _refuse)
    app.add_middleware(metrics.counting)
    return app


async def _call(size: int, function: Callable[..., Result], *arguments: Any) -> Result:
    if size <= MAX_ON_LOOP_BYTES:
        return function(*arguments)
    return await asyncio.to_thread(function, *arguments)


def _json_array(ids: TokenIds, convert: Callable[[TokenIds], object]) -> bytes:
    slices = (ids[start : start + _IDS_PER_SLICE] for start in range(0, len(ids), _IDS_PER_SLICE))
    items = (orjson.dumps(convert(s), option=orjson.OPT_SERIALIZE_NUMPY)[1:-1] for s in slices)
    return b"[%b]" % b",".join(items)


def _json(content: bytes, status: int = 200, headers: Any = None) -> Response:
    return Response(content, status, headers, "application/json")


async def _refuse(request: Request, error: Exception) -> Response:
    """In OpenAI's form, as vLLM's errors are."""
    error = error.cause if isinstance(error, RayTaskError) else error
    status, message, headers = 500, str(error), None
    if isinstance(error, HTTPException):
        status, message, headers = error.status_code, error.detail, error.headers
    elif isinstance(error, Overloaded):
        status, headers = 429, {"Retry-After": "1"}
    elif isinstance(error, PoolError | RayError):
        status = 503
    elif isinstance(error, RaytokError):
        status = 400
    details = {"message": message, "type": HTTPStatus(status).phrase, "code": status}
    return _json(orjson.dumps({"error": details}), status, headers)
