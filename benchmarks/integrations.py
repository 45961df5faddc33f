"""The transformers adapter against `AutoTokenizer`, and `/health` while 20 MB are encoded."""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
from transformers import AutoTokenizer

from benchmarks import harness
from raytok.integrations.transformers import from_pretrained


def adapter(folder, fresh):
    """The call that vLLM makes, on text that neither has seen."""
    tokenizers = {
        "raytok": from_pretrained(folder),
        "AutoTokenizer": AutoTokenizer.from_pretrained(folder),
    }
    actions = {
        name: lambda text, each=each: each(text, truncation=True, max_length=1 << 20)["input_ids"]
        for name, each in tokenizers.items()
    }
    results = {}
    for size, count in (100, 500), (4000, 300), (200_000, 20):
        texts = [fresh.take(size) for _ in range(count)]
        times = harness.median_seconds(actions, texts)
        if actions["raytok"](texts[0]) != actions["AutoTokenizer"](texts[0]):
            raise SystemExit("the ids differ")
        results[f"{size} bytes"] = {
            "ms": {name: 1e3 * seconds for name, seconds in times.items()},
            "speed-up": times["AutoTokenizer"] / times["raytok"],
        }
    return results


def health_under_load(folder, fresh):
    command = [sys.executable, "-m", "raytok", "serve", "-t", folder, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(line for line in server.stderr if " at http://" in line).split()[-1]
            client = httpx.Client(base_url=url, timeout=60, trust_env=False)

            def post(body):
                return client.post("/tokenize", content=body).raise_for_status()

            def ping():
                time.sleep(0.005)
                return harness.seconds(lambda: client.get("/health").raise_for_status())

            idle, busy, requests = [ping() for _ in range(300)], [], []
            for _ in range(5):
                body = json.dumps({"prompt": fresh.take(20_000_000)}).encode()
                with ThreadPoolExecutor(1) as thread:
                    request = thread.submit(harness.seconds, post, body)
                    while not request.done():
                        busy.append(ping())
                requests.append(request.result())
        finally:
            server.terminate()
    return {
        "20 MB request ms": 1e3 * float(np.median(requests)),
        "/health ms, idle": {"median": 1e3 * float(np.median(idle))},
        "/health ms, meanwhile": {"median": 1e3 * float(np.median(busy)), "worst": 1e3 * max(busy)},
    }


def main():
    arguments = harness.parser(__doc__).parse_args()
    os.environ.update(RAYON_NUM_THREADS="1", RAYTOK_THREADS="1")
    fresh = harness.FreshText(arguments.corpus)
    results = {
        "adapter": adapter(arguments.tokenizer, fresh),
        "server": health_under_load(arguments.tokenizer, fresh),
    }
    harness.report(results, arguments.json)


if __name__ == "__main__":
    main()
