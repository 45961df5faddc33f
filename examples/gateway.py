"""An OpenAI-style gateway that does all the work on text. Only ids pass to and from the model.

    TOKENIZER=MODEL UPSTREAM=http://127.0.0.1:8000 uvicorn --port 8080 examples.gateway:app

The upstream is a vLLM that serves MODEL. For more than one process can encode, make a `Pool`, and
await its `encode_openai_async`.
"""

import asyncio
import json
import os
import time
import uuid

import httpx
from fastapi import FastAPI, HTTPException
from fastapi.responses import StreamingResponse

import raytok

SAMPLING = ("model", "max_tokens", "temperature", "top_p", "seed")

app = FastAPI()
upstream = httpx.AsyncClient(base_url=os.environ["UPSTREAM"], timeout=600)
tokenizer = raytok.Tokenizer.load(os.getenv("TOKENIZER", "HuggingFaceTB/SmolLM2-135M-Instruct"))


@app.post("/v1/chat/completions")
@app.post("/v1/completions")
async def complete(body: dict):
    if body.get("sanitize_control_tokens") is False:
        raise HTTPException(400, "a request may not turn sanitize_control_tokens off")
    try:
        ids = await asyncio.to_thread(tokenizer.encode_openai, body)
        streamer = tokenizer.streamer(ids, True, skip_unknown=True, stop=body.get("stop"))
    except raytok.RaytokError as error:
        raise HTTPException(400, str(error)) from None

    pieces, name = decoded(await generate(body, ids), streamer), uuid.uuid4().hex
    if body.get("stream"):
        return StreamingResponse(events(body, name, pieces), media_type="text/event-stream")
    texts, reasons = zip(*[piece async for piece in pieces], strict=True)
    return reply(body, name, "".join(texts), reasons[-1])


async def generate(body, ids):
    onward = {"max_tokens": body.get("max_completion_tokens")}
    onward |= {name: body[name] for name in SAMPLING if name in body}
    onward |= {"prompt": ids.tolist(), "stream": True, "return_token_ids": True}
    request = upstream.build_request("POST", "/v1/completions", json=onward)
    answer = await upstream.send(request, stream=True)
    if answer.is_error:
        raise HTTPException(answer.status_code, (await answer.aread()).decode())
    return answer


async def decoded(answer, streamer):
    """Each piece of text, and with the last one why it is the last."""
    try:
        async for line in answer.aiter_lines():
            if line.startswith("data: {"):
                [choice] = json.loads(line.removeprefix("data: "))["choices"]
                text = streamer.put(choice["token_ids"] or ())
                if streamer.stopped or choice["finish_reason"]:
                    text += streamer.finish()
                    yield text, "stop" if streamer.stopped else choice["finish_reason"]
                    return
                yield text, None
    finally:
        await answer.aclose()  # which ends the generation


async def events(body, name, pieces):
    async for text, reason in pieces:
        yield f"data: {json.dumps(reply(body, name, text, reason))}\n\n"
    yield "data: [DONE]\n\n"


def reply(body, name, text, reason):
    kind, choice = "text_completion", {"text": text}
    if "messages" in body:
        kind = "chat.completion.chunk" if body.get("stream") else "chat.completion"
        choice = {
            "delta" if body.get("stream") else "message": {"role": "assistant", "content": text}
        }
    common = {"id": name, "object": kind, "created": int(time.time()), "model": body.get("model")}
    return common | {"choices": [{"index": 0, **choice, "finish_reason": reason}]}
