"""Mixed requests while workers and the router are killed: are all exact, and is memory flat?"""

import os
import random
import signal
from pathlib import Path

import pyarrow as pa
import ray

import raytok
from benchmarks import harness

WAVE = 100
WAVES_BETWEEN_KILLS = 10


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


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--requests", type=int, default=10_000)
    arguments = parser.parse_args()
    fresh, generator = harness.FreshText(arguments.corpus), random.Random(0)
    reference = raytok.Tokenizer.load(arguments.tokenizer, "reference")
    wrong, kills, memory = 0, [], {"client": [], "the worker that is spared": []}

    # With small caches, they are full early on, and any growth after that is a leak.
    settings = raytok.Settings(prompt_cache_bytes=1 << 20)
    with raytok.Pool(arguments.tokenizer, 0, 2, settings=settings) as pool:
        spared = pool.metrics()["workers"][0]["pid"]
        for wave in range(arguments.requests // WAVE):
            victim = None
            if wave % WAVES_BETWEEN_KILLS == WAVES_BETWEEN_KILLS // 2:
                others = [w["pid"] for w in pool.metrics()["workers"] if w["pid"] != spared]
                kills.append("worker" if others and len(kills) % 3 != 2 else "router")
                router = pool._deployment.router.__ray_call__.remote(lambda router: os.getpid())
                victim = others[0] if kills[-1] == "worker" else ray.get(router)
                for name, pid in zip(memory, (os.getpid(), spared), strict=True):
                    memory[name].append(resident_mb(pid))
            requests = [make_request(pool, reference, fresh, generator) for _ in range(WAVE)]
            if victim:
                os.kill(victim, signal.SIGKILL)
            wrong += sum(ray.get(ref) != wanted for ref, wanted in requests)

    killed = {kind: kills.count(kind) for kind in ("worker", "router")}
    results = {"requests": arguments.requests, "wrong": wrong, "killed": killed, "MB": memory}
    harness.report(results, arguments.json)
    if wrong:
        raise SystemExit("some results were wrong")


if __name__ == "__main__":
    main()
