"""The CUDA engine against the CPU peers and the bus, with the time of each kernel.

Under RAYTOK_CUDA_EMULATOR=1 it is a rehearsal: only the counts of work then mean anything.
"""

import os
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pyarrow as pa

import raytok
from benchmarks import contenders, harness
from benchmarks.contenders import FAST_PEERS
from raytok.data.documents import Documents
from raytok.engines import crossover
from raytok.engines.cuda.encoder import Encoder
from raytok.engines.options import EncodeOptions

REPEATS = 5


def best_of(action, *arguments):
    return min(harness.seconds(action, *arguments) for _ in range(REPEATS))


def host_to_host(arguments, tokenizer, texts):
    """A batch larger than the corpus repeats it, which helps only the CPUs: they cache."""
    copies = max(round(arguments.megabytes * 1e6 / harness.size_of(texts)), 1)
    batch, cores = texts * copies, len(os.sched_getaffinity(0))
    nbytes, column = harness.size_of(batch), pa.array(batch, pa.large_string())
    once = raytok.Tokenizer.load(arguments.tokenizer, "reference").encode_batch(texts)
    wanted, speeds = pa.concat_arrays([once] * copies), {}
    on_cpu = raytok.Tokenizer.load(arguments.tokenizer, "cpu")
    for name, engine, given in [
        ("cuda", tokenizer, column),
        ("cuda, from a list of strings", tokenizer, batch),
        ("cpu", on_cpu, column),
    ]:
        if engine.encode_batch(given) != wanted:
            raise SystemExit(f"{name} gives wrong ids")
        speeds[name] = nbytes / 1e9 / best_of(engine.encode_batch, given)
    yield {"megabytes": nbytes / 1e6, "copies of the corpus": copies, "GB/s": speeds}
    yield {"against the cpu engine": harness.target(speeds["cuda"] / speeds["cpu"], at_least=1)}

    peers, left_out = contenders.start(
        FAST_PEERS, arguments.tokenizer, texts[:64], cores, arguments.tokenizers_1
    )
    theirs = {n: nbytes / 1e9 / peers[n].encode(batch, False)[0] for n in peers.keys() & FAST_PEERS}
    for peer in peers.values():
        peer.close()
    ratio = harness.target(speeds["cuda"] / max(theirs.values()), at_least=5)
    yield {"peers, GB/s": theirs, "left out": left_out, f"against them on {cores} cores": ratio}


def one_prompt(arguments, tokenizer):
    fresh = harness.FreshText(arguments.corpus)
    settings = raytok.Settings(prompt_cache_bytes=0)
    on_cpu = raytok.Tokenizer.load(arguments.tokenizer, "cpu", settings=settings)
    for size in (1_000_000, 256_000, 64_000, 16_000, 4000, 1000):
        prompts = [fresh.take(size) for _ in range(REPEATS)]
        seconds = harness.median_seconds({"cuda": tokenizer.encode, "cpu": on_cpu.encode}, prompts)
        yield {f"{size} bytes, ms": {name: 1e3 * value for name, value in seconds.items()}}
        if size == 1_000_000:
            yield {"1 MB, ms": harness.target(1e3 * seconds["cuda"], at_most=0.8)}


def on_device(engine, texts, rounds):
    """Every lane replays its graph over a full job that is on the device already."""
    lanes = engine.lanes.all
    [nbytes] = {load_full_job(engine, lane, texts, deliver_ids=False) for lane in lanes}

    def replay():
        for _ in range(rounds):
            for lane in lanes:
                lane.launch(nbytes)
        for lane in lanes:
            lane.stream.wait()

    yield {
        "GB/s": harness.target(nbytes * len(lanes) * rounds / 1e9 / best_of(replay), at_least=40)
    }


def decoding(arguments, tokenizer, texts):
    on_cpu = raytok.Tokenizer.load(arguments.tokenizer, "cpu")
    rows, nbytes = on_cpu.encode_batch(texts), harness.size_of(texts)
    for name, engine, given in [
        ("cpu", on_cpu, rows),
        ("cuda, from the host", tokenizer, rows),
        ("cuda, from the device", tokenizer, tokenizer.encode_batch(texts, device=True)),
    ]:
        if engine.decode_batch(given, True).to_pylist() != texts:
            raise SystemExit(f"{name} gives wrong text")
        yield {f"{name}, GB/s": nbytes / 1e9 / best_of(engine.decode_batch, given, True)}


def copy_ceilings(engine):
    space, stream = engine.lanes.all[0].space, engine.lanes.all[0].stream
    host = np.ones(len(space.inbox), np.uint8)

    def rate(nbytes, action, *arguments):
        return nbytes / 1e9 / best_of(lambda: (action(*arguments), stream.wait()))

    def fill_fresh_memory(threads):
        targets = np.array_split(np.empty(threads * len(host), np.uint8), threads)
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(np.copyto, targets, [host] * threads))

    yield {
        "pinned to device": rate(len(host), stream.upload, space["job"], space.inbox),
        "device to pinned": rate(len(space.outbox), stream.download, space.outbox, space["result"]),
        "host to pinned, one thread": rate(len(host), np.copyto, space.inbox, host),
        "into fresh host memory, a thread a lane": rate(
            len(engine.lanes.all) * len(host), fill_fresh_memory, len(engine.lanes.all)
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


def time_per_kernel(engine, corpora):
    lane = engine.lanes.all[0]
    for name, texts in corpora.items():
        nbytes, timed = load_full_job(engine, lane, texts, True), TimedStream(lane.stream)
        for _ in range(REPEATS):
            Encoder(engine.pipeline, engine.tables, lane.space, lane.size_class(nbytes)).encode(
                timed
            )
        yield {name: {"bytes": nbytes, "microseconds": dict(timed.microseconds)}}


def work_per_byte(folder, corpora):
    emulated = raytok.Tokenizer.load(folder, "cuda", settings=raytok.Settings(cuda_emulator=True))
    work = emulated._core.engine.device.library.work
    for name, texts in corpora.items():
        before, nbytes = work(), harness.size_of(texts[:200])
        emulated.encode_batch(texts[:200])
        yield {name: {counter: (n - before[counter]) / nbytes for counter, n in work().items()}}


def load_full_job(engine, lane, texts, deliver_ids):
    column = pa.array(texts * (engine.capacity // harness.size_of(texts) + 1), pa.large_string())
    call = engine.plan(Documents.of(column), EncodeOptions(), None)
    return lane.load(call.source, call.jobs[0], EncodeOptions(), deliver_ids)


def starting(folder):
    loads = {kind: partial(load_afresh, folder, kind) for kind in ("cuda", "cpu")}
    seconds = harness.median_seconds(loads, range(3))
    yield {"seconds that the GPU adds": harness.target(seconds["cuda"] - seconds["cpu"], at_most=2)}
    wins = raytok.Tokenizer.load(folder)._core.cascade.crossover.gpu_wins
    yield {"auto gives the GPU, by bytes": dict(zip(crossover.SIZES, wins, strict=False))}


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--megabytes", type=float, default=256, help="of the large batch")
    parser.add_argument("--tokenizers-1", help="a Python that has tokenizers 1.0")
    arguments = parser.parse_args()
    corpora = {name: harness.documents(arguments.corpus, name) for name in harness.CORPORA}
    prose = corpora["prose"]
    prose = prose[: round(len(prose) * arguments.megabytes * 1e6 / harness.size_of(prose))]
    tokenizer = raytok.Tokenizer.load(arguments.tokenizer, "cuda")
    engine = tokenizer._core.engine
    measurements = {
        "on the device": on_device(engine, prose, 1 if engine.device.emulated else 20),
        "one prompt": one_prompt(arguments, tokenizer),
        "time per kernel": time_per_kernel(engine, corpora),
        "host to host": host_to_host(arguments, tokenizer, prose),
        "copy ceilings, GB/s": copy_ceilings(engine),
        "decoding": decoding(arguments, tokenizer, prose),
        "a warm start": starting(arguments.tokenizer),
        "work per byte": work_per_byte(arguments.tokenizer, corpora),
    }
    results = {
        "card": engine.device.name,
        "job bytes": engine.capacity,
        "lanes": len(engine.lanes.all),
    }
    for name, figures in measurements.items():
        for figure in figures:  # each is saved at once, in case a later one crashes
            results.setdefault(name, {}).update(figure)
            results["fallbacks"] = tokenizer.metrics()["fallbacks"]
            harness.report(results, arguments.json, quiet=True)
    harness.report(results, arguments.json)


def load_afresh(folder, engine, _):
    program = "import sys, raytok; raytok.Tokenizer.load(*sys.argv[1:])"
    subprocess.run([sys.executable, "-c", program, folder, engine], check=True)


if __name__ == "__main__":
    main()
