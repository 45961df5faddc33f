"""The pool against its floor: one local thread, plus an actor that only takes text and gives zeros.

Also how long a giant `encode_async` holds the event loop.
"""

import asyncio
import statistics
import time

import numpy as np
import ray
import tokenizers

import raytok
from benchmarks import harness

SIZES = {  # bytes: how many calls, and the target
    100: (1000, 1.1),
    4000: (600, 1.1),
    200_000: (100, 1.1),
    2_000_000: (30, 1.0),
    12_000_000: (11, 0.9),
}
LOOP_BYTES = 20_000_000


@ray.remote(num_cpus=0)
class Zeros:
    def encode(self, text, count):
        return np.zeros(count, np.int32)


def against_the_floor(pool, actor, local, texts, at_most):
    times = {"pool": [], "one local thread": [], "zeros": []}
    for turn, text in enumerate(texts):
        ids = []
        # Ray leaves UTF-8 on a string that it has sent, so each gets a string of its own.
        copies = [text.encode().decode() for _ in times]
        times["one local thread"].append(
            harness.seconds(lambda t, i: i.append(local.encode(t)), copies.pop(), ids)
        )
        calls = {
            "pool": lambda text, ids: ids.append(ray.get(pool.encode(text))),
            "zeros": lambda text, ids: ray.get(actor.encode.remote(text, len(ids[0]))),
        }
        for name in list(calls)[:: -1 if turn % 2 else 1]:
            times[name].append(harness.seconds(calls[name], copies.pop(), ids))
        if ids[0] != ids[1]:
            raise SystemExit("the ids differ")
    ms = {name: 1e3 * statistics.median(each) for name, each in times.items()}
    ratio = ms["pool"] / (ms["one local thread"] + ms["zeros"])
    return {"ms": ms, "pool over the other two": harness.target(ratio, at_most=at_most)}


async def longest_hold_ms(pool, text):
    """The longest that a task which sleeps for a millisecond is kept waiting beyond that."""
    encoding, longest_s = asyncio.create_task(pool.encode_async(text)), 0.0
    while not encoding.done():
        started = time.perf_counter()
        await asyncio.sleep(0.001)
        longest_s = max(longest_s, time.perf_counter() - started - 0.001)
    await encoding
    return 1e3 * longest_s


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--sizes", type=int, nargs="*", choices=SIZES, default=SIZES)
    arguments = parser.parse_args()
    folder, fresh, results = arguments.tokenizer, harness.FreshText(arguments.corpus), {}
    local = raytok.Tokenizer.load(folder, "cpu", settings=raytok.Settings(threads=1))
    with raytok.Pool(folder, 0, 2) as pool:
        reference, text = (
            tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")),
            fresh.take(2_000_000),
        )
        if ray.get(pool.encode(text)) != reference.encode(text).ids:
            raise SystemExit("the ids are not the reference's")
        actor = Zeros.remote()
        ray.get(actor.encode.remote("", 0))
        for size in arguments.sizes:
            count, at_most = SIZES[size]
            texts = (fresh.take(size) for _ in range(count))
            results[f"{size} bytes"] = against_the_floor(pool, actor, local, texts, at_most)
        texts = ((fresh.take(LOOP_BYTES // 2) + fresh.take(LOOP_BYTES // 2)) for _ in range(9))
        holds = [asyncio.run(longest_hold_ms(pool, text)) for text in texts]
    results["ms that 20 MB hold the event loop"] = {
        "median": harness.target(statistics.median(holds), at_most=10),
        "worst": max(holds),
    }
    harness.report(results, arguments.json)


if __name__ == "__main__":
    main()
