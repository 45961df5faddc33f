"""Mixed requests through kills, freezes and a resize: are all exact, and is memory flat?"""

import asyncio
import itertools
import os
import random
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import ray

import raytok
from benchmarks import harness

WAVE = 100
WAVES_BETWEEN_FAULTS = 10
FAULTS = {
    "worker killed": signal.SIGKILL,
    "worker frozen": signal.SIGSTOP,
    "router killed": signal.SIGKILL,
}
LOST_TIMEOUT_S = 10


def resident_mb(pid):
    """Without the object store, whose pages count for every process that has touched them."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.split("RssAnon:")[1].split()[0]) / 1000


def make_request(pool, reference, fresh, generator, threads):
    """A ref or a future, and what it must come to."""
    text = fresh.take(generator.choices([50, 3000, 200_000, 1_200_000], [90, 9.7, 0.2, 0.1])[0])
    [ids] = reference.encode_batch([text]).to_pylist()
    kind = generator.random()
    if kind < 0.1:
        return pool.decode(ids if kind < 0.05 else pool.encode(text)), reference.decode(ids)
    if kind < 0.2:
        return pool.encode_batch([text] * 2), pa.array([ids] * 2, pa.large_list(pa.int32()))
    if kind < 0.25:
        return threads.submit(asyncio.run, pool.encode_async(text)), ids
    return pool.encode(text), ids


def result_of(request):
    """A lost one raises."""
    return ray.get(request) if isinstance(request, ray.ObjectRef) else request.result()


def victim_of(fault, pool, spared):
    if fault.startswith("router"):
        return ray.get(pool._deployment.router.__ray_call__.remote(lambda router: os.getpid()))
    while not (others := {worker["pid"] for worker in pool.metrics()["workers"]} - {spared}):
        time.sleep(0.5)  # it is still starting again
    return others.pop()


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--requests", type=int, default=10_000)
    arguments = parser.parse_args()
    fresh, generator = harness.FreshText(arguments.corpus), random.Random(0)
    reference = raytok.Tokenizer.load(arguments.tokenizer, "reference")
    wrong, faults, memory = 0, Counter(), {"client": [], "the worker that is spared": []}
    coming = itertools.cycle(FAULTS)

    # With small caches, they are full early on, and any growth after that is a leak.
    settings = raytok.Settings(
        prompt_cache_bytes=1 << 20, lost_timeout_s=LOST_TIMEOUT_S, local_bytes=0
    )
    with (
        raytok.Pool(arguments.tokenizer, 0, 2, settings=settings) as pool,
        ThreadPoolExecutor() as threads,
    ):
        spared = pool.metrics()["workers"][-1]["pid"]  # it is the last to go
        resizing = threads.submit(lambda: [pool.resize(cpu_workers=count) for count in (3, 2)])
        for wave in range(arguments.requests // WAVE):
            fault = wave % WAVES_BETWEEN_FAULTS == WAVES_BETWEEN_FAULTS // 2 and next(coming)
            if fault:
                resizing.result()
            victim = fault and victim_of(fault, pool, spared)
            requests = []
            for number in range(WAVE):
                if fault and number == WAVE // 2:
                    os.kill(victim, FAULTS[fault])
                    faults[fault] += 1
                    for name, pid in zip(memory, (os.getpid(), spared), strict=True):
                        memory[name].append(resident_mb(pid))
                requests.append(make_request(pool, reference, fresh, generator, threads))
            wrong += sum(result_of(request) != wanted for request, wanted in requests)

    results = {"requests": arguments.requests, "wrong": wrong, "faults": faults, "MB": memory}
    harness.report(results, arguments.json)
    if wrong:
        raise SystemExit("some results were wrong")


if __name__ == "__main__":
    main()
