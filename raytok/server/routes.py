"""The routes. Work that grows with a request is done off the event loop, so `/health` is prompt."""

import asyncio
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

import numpy as np
import orjson
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from raytok.errors import Overloaded, PoolError, RaytokError
from raytok.frontend.request import Chat, Prompt
from raytok.frontend.service import Service, off_loop_if_large
from raytok.server import bodies
from raytok.server.limits import Admission, Limits
from raytok.server.metrics import Metrics
from raytok.tokens import TokenIds

JSON, RAW = "application/json", "application/octet-stream"
_IDS_PER_SLICE = 1 << 16  # no call that holds the GIL gets more


def make_app(service: Service, limits: Limits) -> FastAPI:
    app = FastAPI(openapi_url=None)
    admission, metrics, reference = Admission(limits), Metrics(service), service.reference
    reference.token_text(0)  # loading it holds the GIL, so not while requests wait
    guarded = APIRouter(dependencies=[Depends(admission.check_key)])
    max_model_len = limits.max_model_len or service.spec.model_max_length

    def check_size(nbytes: int) -> None:
        if nbytes > (limit := service.settings.max_request_bytes):
            raise HTTPException(413, f"the request is over max_request_bytes={limit}")

    def read_prompt(content: bytearray) -> tuple[Prompt | Chat, bool]:
        body = bodies.read_tokenize(content)
        prompt = bodies.as_prompt(body, service.spec, limits.trust_request_chat_template)
        return prompt, bool(body.return_token_strs)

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
        async with admission.body(request) as content:
            check_size(len(content))
            prompt, with_strings = await off_loop_if_large(len(content), read_prompt, content)
            ids = await service.encode(prompt)
            if RAW in request.headers.get("accept", ""):
                reply = np.asarray(ids, "<i4").tobytes(), RAW
            else:
                reply = await off_loop_if_large(len(ids), describe, ids, with_strings), JSON
        return admission.reply(*reply)

    @guarded.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        async with admission.body(request) as content:
            is_raw = request.headers.get("content-type", "").startswith(RAW)
            ids = await off_loop_if_large(len(content), bodies.read_ids, content, is_raw)
            check_size(ids.nbytes)
            text = await service.decode(ids)
        return admission.reply(orjson.dumps({"prompt": text}), JSON)

    @guarded.get("/metrics")
    async def prometheus() -> Response:
        return Response(await asyncio.to_thread(metrics.render), media_type=CONTENT_TYPE_LATEST)

    @app.get("/health")
    async def health() -> Response:
        if not (workers := service.answering_workers()):
            raise PoolError("no worker is answering")
        return _json(orjson.dumps({"workers": workers}))

    app.include_router(guarded)
    for kind in (HTTPException, RaytokError):
        app.add_exception_handler(kind, _refuse)
    app.add_middleware(metrics.counting)
    return app


def _json_array(ids: TokenIds, convert: Callable[[TokenIds], object]) -> bytes:
    slices = (ids[start : start + _IDS_PER_SLICE] for start in range(0, len(ids), _IDS_PER_SLICE))
    items = (orjson.dumps(convert(s), option=orjson.OPT_SERIALIZE_NUMPY)[1:-1] for s in slices)
    return b"[%b]" % b",".join(items)


def _json(content: bytes, status: int = 200, headers: Any = None) -> Response:
    return Response(content, status, headers, JSON)


async def _refuse(request: Request, error: Exception) -> Response:
    """In OpenAI's form, as vLLM's errors are."""
    status, message, headers = 500, str(error), None
    if isinstance(error, HTTPException):
        status, message, headers = error.status_code, error.detail, error.headers
    elif isinstance(error, Overloaded):
        status, headers = 429, {"Retry-After": "1"}
    elif isinstance(error, PoolError):
        status = 503
    elif isinstance(error, RaytokError):
        status = 400
    details = {"message": message, "type": HTTPStatus(status).phrase, "code": status}
    return _json(orjson.dumps({"error": details}), status, headers)
