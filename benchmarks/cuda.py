"""The CUDA engine against the CPU peers and the bus, with the time of each kernel.

Under RAYTOK_CUDA_EMULATOR=1 it is a rehearsal: only the counts of work then mean anything.
"""

import os
import statistics
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pyarrow as pa

import raytok
from benchmarks import contenders, harness
from benchmarks.contenders import FAST_PEERS
from raytok.data.documents import Documents
from raytok.engines.cuda.encoder import Encoder
from raytok.engines.options import EncodeOptions

REPEATS = 5


def best_of(action):
    return min(harness.seconds(action) for _ in range(REPEATS))


def host_to_host(arguments, tokenizer, texts):
    """A batch larger than the corpus repeats it, which helps only the peers: they cache."""
    copies = max(round(arguments.megabytes * 1e6 / harness.size_of(texts)), 1)
    batch, cores = texts * copies, len(os.sched_getaffinity(0))
    nbytes, column = harness.size_of(batch), pa.array(batch, pa.large_string())
    peers, left_out = contenders.start(
        FAST_PEERS, arguments.tokenizer, texts[:64], cores, arguments.tokenizers_1
    )
    speeds = {
        name: nbytes / 1e9 / peers[name].encode(batch, False)[0]
        for name in peers.keys() & FAST_PEERS
    }
    for peer in peers.values():
        peer.close()
    ours = nbytes / 1e9 / best_of(lambda: tokenizer.encode_batch(column))
    return {
        "megabytes": nbytes / 1e6,
        "copies of the corpus": copies,
        "GB/s": {"raytok cuda": ours, **speeds},
        "left out": left_out,
        f"against the fastest peer on {cores} cores": harness.target(
            ours / max(speeds.values()), at_least=3
        ),
    }


def one_prompt(arguments, tokenizer):
    fresh = harness.FreshText(arguments.corpus)
    peers, _ = contenders.start(
        FAST_PEERS, arguments.tokenizer, [fresh.take(10_000)], 1, arguments.tokenizers_1
    )
    milliseconds = {}
    for size in (1000, 4000, 16_000, 64_000, 256_000, 1_000_000):
        prompts = [fresh.take(size) for _ in range(REPEATS)]
        times = {
            name: [peers[name].encode([p], False)[0] for p in prompts]
            for name in peers.keys() & FAST_PEERS
        }
        milliseconds[size] = {
            "raytok cuda": 1e3
            * statistics.median(harness.seconds(tokenizer.encode, p) for p in prompts),
            "fastest peer": 1e3 * min(map(statistics.median, times.values())),
        }
    for peer in peers.values():
        peer.close()
    gains = {size: row["fastest peer"] / row["raytok cuda"] for size, row in milliseconds.items()}
    return {
        "ms by bytes": milliseconds,
        "the GPU overtakes by, bytes": next(
            (size for size, gain in gains.items() if gain > 1), None
        ),
        "1 MB against the fastest peer on one core": harness.target(gains[1_000_000], at_least=10),
    }


def on_device(engine, job, rounds):
    """Every lane replays its graph over a full job that is on the device already."""
    with ExitStack() as stack:
        lanes = [stack.enter_context(engine.lane()) for _ in range(engine.lane_count)]
        [size_class] = {lane.load(job, EncodeOptions(), deliver_ids=False) for lane in lanes}

        def replay():
            for _ in range(rounds):
                for lane in lanes:
                    lane.launch(size_class)
            for lane in lanes:
                lane.stream.wait()

        return harness.target(job.nbytes * len(lanes) * rounds / 1e9 / best_of(replay), at_least=40)


def copy_ceilings(engine):
    with engine.lane() as lane:
        space, stream = lane.space, lane.stream
        host = np.ones(len(space.inbox), np.uint8)

        def rate(nbytes, action, *arguments):
            return nbytes / 1e9 / best_of(lambda: (action(*arguments), stream.wait()))

        def fill_fresh_memory(threads):
            targets = np.array_split(np.empty(threads * len(host), np.uint8), threads)
            with ThreadPoolExecutor(threads) as pool:
                list(pool.map(np.copyto, targets, [host] * threads))

        return {
            "pinned to device": rate(len(host), stream.upload, space["job"], space.inbox),
            "device to pinned": rate(
                len(space.outbox), stream.download, space.outbox, space["result"]
            ),
            "host to pinned, one thread": rate(len(host), np.copyto, space.inbox, host),
            "into fresh host memory, a thread a lane": rate(
                engine.lane_count * len(host), fill_fresh_memory, engine.lane_count
            ),
        }


class TimedStream:
    """Waits after every launch, so each time includes a few microseconds for that."""

    def __init__(self, stream):
        self._stream, self.zero, self.microseconds = stream, stream.zero, Counter()

    def launch(self, kernel, *arguments):
        self._stream.wait()
        elapsed = harness.seconds(
            lambda: (self._stream.launch(kernel, *arguments), self._stream.wait())
        )
        self.microseconds[kernel] += 1e6 * elapsed / REPEATS


def time_per_kernel(engine, job):
    with engine.lane() as lane:
        size_class, timed = (
            lane.load(job, EncodeOptions(), deliver_ids=True),
            TimedStream(lane.stream),
        )
        for _ in range(REPEATS):
            Encoder(engine.pipeline, engine.tables, lane.space, size_class).encode(timed)
    return {"bytes": job.nbytes, "microseconds": dict(timed.microseconds)}


def work_per_byte(emulated, texts):
    engine = emulated._core.engine
    before, launches = engine.device.library.work(), engine.device.launches
    encoded = engine.encode(Documents.of(texts), EncodeOptions())
    nbytes, jobs = harness.size_of(texts), len(engine._runs(Documents.of(texts), EncodeOptions()))
    counts = {
        name: (total - before[name]) / nbytes
        for name, total in engine.device.library.work().items()
    }
    return counts | {
        "tokens": len(encoded.rows.ids) / nbytes,
        "launches a job": (engine.device.launches - launches) / jobs,
    }


def first_job(engine, texts):
    documents = Documents.of(texts * (engine.capacity // harness.size_of(texts) + 1))
    runs = documents.runs(engine.max_document_bytes, 4)
    return next(
        job
        for job in (documents.slice(*run) for run in runs)
        if job.nbytes <= engine.max_document_bytes
    )


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--megabytes", type=float, default=256, help="of the large batch")
    parser.add_argument("--tokenizers-1", help="a Python that has tokenizers 1.0")
    arguments = parser.parse_args()
    corpora = {name: harness.documents(arguments.corpus, name) for name in harness.CORPORA}
    samples = {name: texts[:200] for name, texts in corpora.items()}

    tokenizer = raytok.Tokenizer.load(arguments.tokenizer, "cuda")
    engine, reference = (
        tokenizer._core.engine,
        raytok.Tokenizer.load(arguments.tokenizer, "reference"),
    )
    if any(tokenizer.encode_batch(t) != reference.encode_batch(t) for t in samples.values()):
        raise SystemExit("the cuda engine gives wrong ids")
    starts = harness.median_seconds(
        {
            kind: lambda _, kind=kind: load_afresh(arguments.tokenizer, kind)
            for kind in ("cuda", "cpu")
        },
        range(3),
    )
    emulated = raytok.Tokenizer.load(
        arguments.tokenizer, "cuda", settings=raytok.Settings(cuda_emulator=True)
    )
    jobs = {name: first_job(engine, texts) for name, texts in corpora.items()}
    results = {
        "card": engine.device.name,
        "job bytes": engine.capacity,
        "lanes": engine.lane_count,
        "seconds that a warm start adds": harness.target(starts["cuda"] - starts["cpu"], at_most=2),
        "work per byte": {name: work_per_byte(emulated, texts) for name, texts in samples.items()},
        "host to host": host_to_host(arguments, tokenizer, corpora["prose"]),
        "one prompt": one_prompt(arguments, tokenizer),
        "on the device, GB/s": on_device(
            engine, jobs["prose"], 1 if engine.device.emulated else 20
        ),
        "copy ceilings, GB/s": copy_ceilings(engine),
        "time per kernel": {name: time_per_kernel(engine, job) for name, job in jobs.items()},
        "fallbacks": tokenizer.metrics()["fallbacks"],
    }
    harness.report(results, arguments.json)


def load_afresh(folder, engine):
    program = "import sys, raytok; raytok.Tokenizer.load(*sys.argv[1:])"
    subprocess.run([sys.executable, "-c", program, folder, engine], check=True)


if __name__ == "__main__":
    main()
