"""A gateway that tokenizes, and hands the ids to an OpenAI-style completions endpoint.

vLLM and NVIDIA Dynamo take a list of ids as `prompt`, and then do no tokenizing of their own.

    UPSTREAM=http://127.0.0.1:8000 uvicorn --port 8080 examples.gateway:app
"""

import os
from contextlib import asynccontextmanager

import httpx
from fastapi import FastAPI, HTTPException, Request
from fastapi.responses import StreamingResponse
from starlette.background import BackgroundTask

import raytok


@asynccontextmanager
async def lifespan(app: FastAPI):
    with raytok.Pool(os.getenv("TOKENIZER", "openai-community/gpt2")) as pool:
        async with httpx.AsyncClient(base_url=os.environ["UPSTREAM"], timeout=600) as upstream:
            yield {"pool": pool, "upstream": upstream}


app = FastAPI(lifespan=lifespan)


@app.post("/v1/completions")
async def complete(body: dict, request: Request):
    if not isinstance(body.get("prompt"), str):
        raise HTTPException(400, "the prompt must be a string")
    try:
        ids = await request.state.pool.encode_async(body["prompt"])
    except raytok.RaytokError as error:
        raise HTTPException(
            429 if isinstance(error, raytok.Overloaded) else 400, str(error)
        ) from None

    upstream = request.state.upstream
    onward = upstream.build_request("POST", "/v1/completions", json=body | {"prompt": ids.tolist()})
    answer = await upstream.send(onward, stream=True)
    return StreamingResponse(
        answer.aiter_bytes(),
        answer.status_code,
        media_type=answer.headers.get("content-type"),
        background=BackgroundTask(answer.aclose),
    )
