"""Mixed requests while processes are killed and frozen: are all exact, and is memory flat?"""

import itertools
import os
import random
import signal
import time
from collections import Counter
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


def make_request(pool, reference, fresh, generator):
    """A ref, and what it must come to."""
    text = fresh.take(generator.choices([50, 3000, 200_000], [90, 9.8, 0.2])[0])
    [ids] = reference.encode_batch([text]).to_pylist()
    kind = generator.random()
    if kind < 0.1:
        return pool.decode(ids), reference.decode(ids)
    if kind < 0.2:
        return pool.encode_batch([text] * 2), pa.array([ids] * 2, pa.large_list(pa.int32()))
    return pool.encode(text), ids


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
    settings = raytok.Settings(prompt_cache_bytes=1 << 20, lost_timeout_s=LOST_TIMEOUT_S)
    with raytok.Pool(arguments.tokenizer, 0, 2, settings=settings) as pool:
        spared = pool.metrics()["workers"][0]["pid"]
        for wave in range(arguments.requests // WAVE):
            fault = wave % WAVES_BETWEEN_FAULTS == WAVES_BETWEEN_FAULTS // 2 and next(coming)
            victim = fault and victim_of(fault, pool, spared)
            requests = []
            for number in range(WAVE):
                if fault and number == WAVE // 2:
                    os.kill(victim, FAULTS[fault])
                    faults[fault] += 1
                    for name, pid in zip(memory, (os.getpid(), spared), strict=True):
                        memory[name].append(resident_mb(pid))
                requests.append(make_request(pool, reference, fresh, generator))
            wrong += sum(ray.get(ref) != wanted for ref, wanted in requests)  # a lost one raises

    results = {"requests": arguments.requests, "wrong": wrong, "faults": faults, "MB": memory}
    harness.report(results, arguments.json)
    if wrong:
        raise SystemExit("some results were wrong")


if __name__ == "__main__":
    main()
