"""Compares chats with transformers, and with a running vLLM, on generated requests.

    vllm launch render MODEL --trust-request-chat-template --enable-auto-tool-choice \\
        --tool-call-parser hermes
    python -m benchmarks.parity --tokenizer MODEL --templates FOLDER --vllm http://127.0.0.1:8000

A request that only the other side refuses is counted apart: it has no ids to differ from.
"""

import argparse
import json
import logging
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path

import httpx
from transformers import PreTrainedTokenizerFast

import raytok
from raytok.chat.drops import DROPS
from tests.chats import Requests


def outcome(compute):
    try:
        return compute()
    except Exception:
        return None


UNPROTECTED = {"sanitize_control_tokens": False}


def verdict(ours, theirs):
    if theirs is None:
        return "both refuse" if ours is None else "only they refuse"
    return "equal" if ours == theirs else "only we refuse" if ours is None else "DIFFERENT"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", required=True)
    parser.add_argument("--templates", type=Path, required=True, help="a folder of .jinja files")
    parser.add_argument("--vllm", help="its URL")
    parser.add_argument("--requests", type=int, default=30, help="for each template")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    ours = raytok.Tokenizer.load(arguments.tokenizer)
    theirs = PreTrainedTokenizerFast.from_pretrained(arguments.tokenizer)
    client = httpx.Client(base_url=arguments.vllm or "", trust_env=False, timeout=60)
    counts = defaultdict(Counter)

    def note(peer, path, request, mine, others):
        counts[peer][result := verdict(outcome(mine), outcome(others))] += 1
        if result in ("DIFFERENT", "only we refuse") and "parts" not in peer:
            print(json.dumps([peer, result, path.name, request]))

    def from_vllm(body):
        return client.post("/v1/chat/completions/render", json=body).json()["token_ids"]

    for path in sorted(arguments.templates.glob("*.jinja")):
        requests, template = Requests(path.name), {"chat_template": path.read_text()}
        for _ in range(arguments.requests):
            messages, options = requests.chat()
            mine = partial(ours.render_chat, messages, drop=DROPS, **options, **template)
            others = partial(theirs.apply_chat_template, messages, **options, **template)
            # raytok joins parts into text for a template that would mangle them.
            has_parts = any(isinstance(each.get("content"), list) for each in messages)
            peer = "transformers, with parts" if has_parts else "transformers"
            note(peer, path, [messages, options], mine, partial(others, tokenize=False))
            if arguments.vllm:
                whole = (body := requests.body()) | template
                note(
                    "vllm",
                    path,
                    body,
                    partial(
                        ours.encode_openai,
                        whole | UNPROTECTED,
                        trust_chat_template=True,
                        drop=DROPS,
                    ),
                    partial(from_vllm, whole),
                )
    print(json.dumps(counts))


if __name__ == "__main__":
    main()
