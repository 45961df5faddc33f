"""The routes. Work that grows with a request is done off the event loop, so `/health` is prompt."""

import asyncio
import time
from collections.abc import Sequence
from http import HTTPStatus
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
import orjson
from msgspec import Struct
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from raytok.chat.openai import checked, read_body
from raytok.chat.request import Chat
from raytok.core.calls import Call
from raytok.core.prompt import Prompt
from raytok.data.rows import Rows
from raytok.errors import (
    InputError,
    LoadError,
    Overloaded,
    PoolError,
    RaytokError,
    SettingsError,
    as_flags,
    message_of,
)
from raytok.server import bodies, replies
from raytok.server.limits import Admission, Limits
from raytok.server.metrics import Metrics
from raytok.server.service import Service, off_loop_if_large
from raytok.tokens import Ids, TokenIds

JSON, RAW = "application/json", "application/octet-stream"
ANY_MODEL = "*"
MAX_PROMPTS = 1024
"""In one request."""
REPLY_BODIES = 4
"""A text may be as long as so many of the largest bodies."""
_MAX_UNCHECKED_TOKEN_BYTES = 4096
_IDS_PER_BYTE_OF_WORK = 2
"""Writing so many ids as JSON takes about as long as encoding a byte of a chat."""


class _Tokenize(Struct):
    return_token_strs: bool | None = None


class _Read(NamedTuple):
    service: Service
    body: dict[str, Any]
    prompts: list[Prompt | Chat] | Call[tuple[Rows, Rows]]


class _Encoded(NamedTuple):
    service: Service
    body: dict[str, Any]
    rows: list[TokenIds]
    type_ids: list[TokenIds]
    """Of pairs."""


def make_app(services: Sequence[Service], limits: Limits) -> Starlette:
    routes, metrics = _Routes(services, limits), Metrics(services)

    async def prometheus(request: Request) -> Response:
        routes.admission.check_key(request)
        return Response(await asyncio.to_thread(metrics.render), media_type=CONTENT_TYPE_LATEST)

    posts = {
        "/tokenize": routes.tokenize,
        "/detokenize": routes.detokenize,
        "/v1/chat/completions/render": routes.render,
        "/v1/completions/render": routes.render,
    }
    gets = {"/v1/models": routes.models, "/health": routes.health, "/metrics": prometheus}
    table = [Route(path, handler, methods=["POST"]) for path, handler in posts.items()]
    table += [Route(path, handler) for path, handler in gets.items()]
    return Starlette(
        routes=table,
        middleware=[Middleware(metrics.counting, {*posts, *gets})],
        exception_handlers=dict.fromkeys((HTTPException, RaytokError, Exception), _refuse),
    )


class _Routes:
    def __init__(self, services: Sequence[Service], limits: Limits) -> None:
        self._services = {service.spec.name: service for service in services}
        names = limits.model_names
        self._takes_any_name = ANY_MODEL in names
        named = zip(names, cycle(services))
        self._listed = {name: each for name, each in named if name != ANY_MODEL} or self._services
        self._limits, self.admission, self._started = limits, Admission(limits), int(time.time())

    async def tokenize(self, request: Request) -> Response:
        async with self.admission.body(request) as content:
            service, body, rows, types = await self._encode(content)
            if RAW in request.headers.get("accept", ""):
                if len(rows) != 1:
                    raise InputError(f"{RAW} holds the ids of one prompt; for more, accept JSON")
                reply = np.asarray(rows[0], "<i4").tobytes(), RAW
            else:
                spellings = (
                    service.reference if checked(body, _Tokenize).return_token_strs else None
                )
                length = self._limits.model_length(service.spec)
                described = rows, types, bodies.has_several(body), length, spellings
                work = sum(map(len, rows + types)) // (1 if spellings else _IDS_PER_BYTE_OF_WORK)
                reply = await off_loop_if_large(work, replies.tokens, *described), JSON
        return self.admission.reply(*reply)

    async def render(self, request: Request) -> Response:
        needed = "messages" if "/chat/" in request.scope["path"] else "prompt"
        async with self.admission.body(request) as content:
            service, body, rows, _ = await self._encode(content, needed)
            reply = await off_loop_if_large(
                sum(map(len, rows)) // _IDS_PER_BYTE_OF_WORK, replies.generate_requests, body, rows,
                self._limits.model_length(service.spec), request.headers.get("x-request-id"),
            )  # fmt: skip
        return self.admission.reply(reply, JSON)

    async def detokenize(self, request: Request) -> Response:
        def read(content: bytearray) -> tuple[Service, Ids]:
            if request.headers.get("content-type", "").startswith(RAW):
                return self._service(request.query_params.get("model")), bodies.raw_ids(content)
            body = bodies.read_json(content)
            return self._service(body.get("model")), bodies.listed_ids(body)

        async with self.admission.body(request) as content:
            service, ids = await off_loop_if_large(len(content), read, content)
            _check_size(service, ids.nbytes)
            await off_loop_if_large(ids.nbytes, self._check_text_size, service, ids)
            text = await service.decode(ids)
        return self.admission.reply(orjson.dumps({"prompt": text}), JSON)

    async def models(self, request: Request) -> Response:
        self.admission.check_key(request)
        lengths = {name: self._limits.model_length(s.spec) for name, s in self._listed.items()}
        return _json(replies.models(lengths, self._started))

    async def health(self, request: Request) -> Response:
        if not all(workers := [service.live_workers() for service in self._services.values()]):
            raise PoolError("no worker is alive")
        return _json(orjson.dumps({"workers": sum(workers)}))

    def _check_text_size(self, service: Service, ids: Ids) -> None:
        """A few ids of a long token would make a huge reply."""
        limit, reference = REPLY_BODIES * self._limits.max_body_bytes, service.reference
        if len(ids) * _MAX_UNCHECKED_TOKEN_BYTES > limit:
            known, counts = np.unique(ids, return_counts=True)
            sizes = [len(reference.find_token(each) or "") for each in known.tolist()]
            if (characters := int(counts @ sizes)) > limit:
                raise HTTPException(
                    413, f"these ids spell {characters:,} characters, and the limit is {limit:,}"
                )

    def _service(self, model: object) -> Service:
        """Another model's ids would be wrong, so a name that is not served is refused."""
        if len(self._services) == 1 and (model in (None, "") or self._takes_any_name):
            return next(iter(self._services.values()))
        served = ", ".join(self._listed)
        if not isinstance(model, str):
            raise InputError(f"model: name one of {served}")
        service = self._listed.get(model) or self._services.get(model)
        if service is None:
            raise HTTPException(
                404,
                f"the model {model!r:.80} does not exist; there are {served}. If it has the same "
                "tokenizer as one of them, start the server with --served-model-name",
            )
        return service

    async def _encode(self, content: bytearray, needed: str | None = None) -> _Encoded:
        service, body, prompts = await off_loop_if_large(len(content), self._read, content, needed)
        if isinstance(prompts, Call):
            ids, types = await service.run(prompts)
            return _Encoded(service, body, list(map(TokenIds, ids)), list(map(TokenIds, types)))
        try:
            return _Encoded(service, body, [await service.encode(each) for each in prompts], [])
        except LoadError as error:
            raise _blamed(error, service, body) from None

    def _read(self, content: bytearray, needed: str | None) -> _Read:
        body = bodies.read_json(content)
        _check_size(service := self._service(body.get("model")), len(content))
        if needed and body.get(needed) is None:
            raise InputError(f"{needed}: Field required")
        if bodies.has_several(body) and len(body["prompt"]) > MAX_PROMPTS:
            raise InputError(f"a request may have at most {MAX_PROMPTS} prompts")
        if not needed and body.get("text_pair") is not None:
            return _Read(service, body, bodies.as_pairs(body, service.spec, self._limits))
        try:
            prompts = bodies.as_prompts(read_body(body), len(content), service.spec, self._limits)
        except LoadError as error:
            raise _blamed(error, service, body) from None
        return _Read(service, body, prompts)


def _blamed(error: LoadError, service: Service, body: dict[str, Any]) -> RaytokError:
    """A template that is missing or broken is the request's fault, unless it is the model's."""
    templates = service.spec.chat_templates
    is_the_models = (body.get("chat_template") or "default") in templates
    return error if is_the_models else InputError(message_of(error))


def _check_size(service: Service, nbytes: int) -> None:
    if nbytes > (limit := service.settings.max_request_bytes):
        raise HTTPException(413, f"the request is over max_request_bytes={limit}")


def _json(content: bytes, status: int = 200, headers: Any = None) -> Response:
    return Response(content, status, headers, JSON)


async def _refuse(request: Request, error: Exception) -> Response:
    """In OpenAI's form, as vLLM's errors are."""
    status, message, headers = 500, as_flags(message_of(error)), None
    if isinstance(error, HTTPException):
        status, message, headers = error.status_code, error.detail, error.headers
    elif isinstance(error, Overloaded):
        status, headers = 429, {"Retry-After": "1"}
    elif isinstance(error, PoolError):
        status = 503
    elif isinstance(error, InputError | SettingsError):
        status = 400
    elif not isinstance(error, RaytokError):
        message = f"raytok failed with {type(error).__name__}; its log has the details"
    message = message.encode(errors="backslashreplace").decode()
    details = {"message": message, "type": HTTPStatus(status).phrase, "code": status}
    return _json(orjson.dumps({"error": details}), status, headers)
