"""Serving: async calls against a bare Ray actor, the prefix cache, and routing under a mix."""

import asyncio
import gc
import itertools
import os
import random
import time

import fastokens
import numpy as np
import ray

import raytok
from benchmarks import harness
from raytok.pool.control import cluster

UNCACHED = {"prompt_cache_bytes": 0}


@ray.remote(num_cpus=0)
class BareActor:
    """The same engine, with nothing around it."""

    def __init__(self, folder):
        self._tokenizer = raytok.Tokenizer.load(folder, "cpu", settings=raytok.Settings(**UNCACHED))

    def encode(self, text):
        return self._tokenizer.encode(text)


async def short_async_call(pool, local, fresh):
    times = {"encode_async": [], "in process": []}
    for text in (fresh.take(4000) for _ in range(600)):
        started = time.perf_counter()
        await pool.encode_async(text)
        times["encode_async"].append(time.perf_counter() - started)
        times["in process"].append(harness.seconds(local.encode, text))
    medians = {name: 1e3 * float(np.median(each)) for name, each in times.items()}
    return {
        "ms": medians,
        "ratio": harness.target(medians["encode_async"] / medians["in process"], at_most=3),
    }


async def many_in_flight(pool, actor, fresh, in_flight=64):
    async def rate(encode, count):
        texts = iter([fresh.take(100) for _ in range(count)])

        async def client():
            for text in texts:
                await encode(text)

        started = time.perf_counter()
        await asyncio.gather(*(client() for _ in range(in_flight)))
        return count / (time.perf_counter() - started)

    rounds = [
        (await rate(pool.encode_async, 20_000), await rate(actor.encode.remote, 2000))
        for _ in range(3)
    ]
    ours, bare = np.median(rounds, axis=0).tolist()
    return {
        "requests/s": {"encode_async": ours, "bare actor": bare},
        "ratio": harness.target(ours / bare, at_least=10),
    }


def prefix_cache(folder, fresh):
    cached = raytok.Tokenizer.load(folder, "cpu")
    uncached = raytok.Tokenizer.load(folder, "cpu", settings=raytok.Settings(**UNCACHED))
    bare = fastokens.Tokenizer.from_file(str(folder / "tokenizer.json"))
    roles = itertools.cycle(["user", "assistant"])

    def turns(count):
        return "".join(
            f"<|im_start|>{next(roles)}\n{fresh.take(970)}<|im_end|>\n" for _ in range(count)
        )

    misses = harness.median_seconds(
        {"cache": cached.encode, "none": uncached.encode}, [turns(200) for _ in range(40)]
    )
    grown = [  # eight conversations, each growing from 180 to 220 KB
        text
        for _ in range(8)
        for text in itertools.accumulate([turns(180), *(turns(1) for _ in range(40))])
    ]
    hits = harness.median_seconds(
        {"cache": cached.encode, "bare": lambda text: bare.encode_batch_flat([text])}, grown
    )
    if cached.encode(grown[-1]) != uncached.encode(grown[-1]):
        raise SystemExit("warm differs from cold")
    return {
        "ms": {
            "hit": 1e3 * hits["cache"],
            "bare fastokens": 1e3 * hits["bare"],
            "miss": 1e3 * misses["cache"],
        },
        "a hit against bare fastokens": harness.target(hits["bare"] / hits["cache"], at_least=4),
        "a miss against no cache": harness.target(misses["cache"] / misses["none"], at_most=1.15),
    }


async def mixed_sizes(pool, actors, fresh, count=2000, interval_s=0.003):
    """Requests arrive on a clock, whatever has been answered. One in a hundred is 2 MB."""
    sizes = [2_000_000 if n % 100 == 50 else 200 for n in range(count)]
    texts, turn = [fresh.take(size) for size in sizes], itertools.cycle(actors)
    gaps = [random.Random(n).expovariate(1 / interval_s) for n in range(count)]

    async def p99_ms(send):
        async def request(text):
            started = time.perf_counter()
            await send(text)
            return time.perf_counter() - started

        tasks = []
        for text, gap in zip(texts, gaps, strict=True):
            tasks.append(asyncio.create_task(request(text)))
            await asyncio.sleep(gap)
        latencies = np.array(await asyncio.gather(*tasks))
        return 1e3 * float(np.quantile(latencies[np.array(sizes) < 1000], 0.99))

    gc.collect()
    gc.freeze()  # a full collection in this process would be the p99 of both
    senders = pool.encode, lambda text: next(turn).encode.remote(text)
    rounds = [[await p99_ms(send) for send in senders] for _ in range(5)]
    ours, theirs = np.median(rounds, axis=0).tolist()
    return {
        "p99 ms": {"pool": ours, "round-robin": theirs},
        "ratio": harness.target(ours / theirs, at_most=0.5),
    }


def main():
    arguments = harness.parser(__doc__).parse_args()
    folder, fresh = arguments.tokenizer, harness.FreshText(arguments.corpus)
    os.environ.update(RAYON_NUM_THREADS="1", FASTOKENS_BPE_THREADS="1", RAYTOK_THREADS="1")
    results = {"prefix cache": prefix_cache(folder, fresh)}
    local = raytok.Tokenizer.load(folder, "cpu")
    with cluster.connection(None):
        actors = [BareActor.remote(folder) for _ in range(2)]
        ray.get([actor.encode.remote("warm") for actor in actors])
        with raytok.Pool(folder, 0, 1) as pool:
            results["encode_async at 4 KB"] = asyncio.run(short_async_call(pool, local, fresh))
        with raytok.Pool(folder, 0, 1, settings=raytok.Settings(local_bytes=0, **UNCACHED)) as pool:
            results["64 in flight"] = asyncio.run(many_in_flight(pool, actors[0], fresh))
            pool.resize(cpu_workers=2)
            results["1% of 2 MB prompts"] = asyncio.run(mixed_sizes(pool, actors, fresh))
    harness.report(results, arguments.json)


if __name__ == "__main__":
    main()
