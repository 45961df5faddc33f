"""The CPU engine's other costs: long pieces, short prompts, decoding, loading, threads, memory."""

import base64
import ctypes
import gc
import math
import random
import statistics
import string
import subprocess
import sys
import tempfile
from pathlib import Path

import fastokens
import tokenizers

import raytok
from benchmarks import contenders, engines, harness
from raytok.data.documents import Documents
from raytok.engines.native.engine import NativeEngine
from raytok.engines.options import EncodeOptions

PIECE_BYTES = 10_000
ROUNDS = 9

LOAD = """
import sys, time, raytok.tokenizer, tokenizers
folder, cache = sys.argv[1:]
started = time.perf_counter()
if cache:
    settings = raytok.Settings(compile_cache_dir=cache)
    raytok.Tokenizer.load(folder, "cpu", settings=settings).encode("High water is at six.")
else:
    loaded = tokenizers.Tokenizer.from_file(folder + "/tokenizer.json")
print(time.perf_counter() - started)
"""


def load(folder, **settings):
    return raytok.Tokenizer.load(folder, "cpu", settings=raytok.Settings(**settings))


def long_pieces(arguments):
    generator = random.Random(0)
    multilingual = "".join(harness.documents(arguments.corpus, "multilingual"))
    ideographs = "".join(c for c in multilingual if "\u4e00" <= c <= "\u9fff")

    def chinese(size):
        start = generator.randrange(len(ideographs) - size // 3)
        return ideographs[start : start + size // 3]

    kinds = {
        "base64": lambda size: base64.b64encode(generator.randbytes(size * 3 // 4)).decode(),
        "DNA": lambda size: "".join(generator.choices("ACGT", k=size)),
        "Chinese": chinese,
    }
    names, results = ["raytok cpu", *contenders.FAST_PEERS], {}
    for kind, make in kinds.items():
        batches = [[make(PIECE_BYTES) for _ in range(8)] for _ in range(12)]
        speeds, notes = engines.race(batches, arguments.tokenizer, names, arguments.tokenizers_1)
        tokenizer = load(arguments.tokenizer, threads=1)
        short, long = (
            statistics.median(
                harness.seconds(tokenizer.encode_batch, [make(size)]) for _ in range(9)
            )
            for size in (PIECE_BYTES, 10 * PIECE_BYTES)
        )
        results[kind] = engines.against_the_best(speeds, notes, 1) | {
            "time for ten times the length": long / short
        }
    return results


def side_by_side(ours, theirs, inputs, calls_each, at_most):
    times = harness.median_seconds({"raytok": ours, "peer": theirs}, inputs)
    return {
        "µs": {name: 1e6 * seconds / calls_each for name, seconds in times.items()},
        "ratio": harness.target(times["raytok"] / times["peer"], at_most=at_most),
    }


def short_prompts(folder, fresh):
    encoders = load(folder), fastokens.Tokenizer.from_file(str(folder / "tokenizer.json"))
    actions = [lambda texts, e=each.encode: [e(text) for text in texts] for each in encoders]
    inputs = [[fresh.take(100) for _ in range(100)] for _ in range(300)]
    return side_by_side(*actions, inputs, 100, at_most=1)


def decoding(folder, fresh):
    ours, reference = load(folder), tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    rows = [ours.encode(fresh.take(8000)).tolist()[:1000] for _ in range(300)]

    def stream_ours(ids):
        streamer = ours.streamer()
        return [streamer.put(token) for token in ids]

    def stream_theirs(ids):
        stream = tokenizers.decoders.DecodeStream(skip_special_tokens=False)
        return [stream.step(reference, token) for token in ids]

    if any(ours.decode(ids) != reference.decode(ids, False) for ids in rows[:20]):
        raise SystemExit("the texts differ")
    return {
        "decode of 1,000 ids": side_by_side(
            ours.decode, lambda ids: reference.decode(ids, False), rows, 1, at_most=0.1
        ),
        "a streamed token": side_by_side(stream_ours, stream_theirs, rows, 1000, at_most=1),
    }


def loading(folder):
    def seconds(cache):
        return float(subprocess.check_output([sys.executable, "-c", LOAD, folder, cache]))

    with tempfile.TemporaryDirectory() as cache:
        first = seconds(cache)
        rounds = [(seconds(cache), seconds("")) for _ in range(ROUNDS)]
    second, theirs = map(statistics.median, zip(*rounds, strict=True))
    return {
        "s": {"first": first, "second": second, "tokenizers": theirs},
        "ratio": harness.target(second / theirs, at_most=0.3),
    }


def two_threads(folder, texts):
    def speedup(batch):
        rounds = [
            [harness.seconds(load(folder, threads=count).encode_batch, batch) for count in (1, 2)]
            for _ in range(ROUNDS)
        ]
        return harness.target(statistics.median(one / two for one, two in rounds), at_least=1.6)

    return {"a batch": speedup(texts), "one document": speedup(["".join(texts)])}


def memory(folder, texts):
    """Each pass shifts the letters, so that the engine keeps meeting new words."""

    def own_bytes():
        ctypes.CDLL(None).malloc_trim(0)
        return int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) * 1024

    reference, letters = load(folder)._core.reference, string.ascii_lowercase
    gc.collect()
    nbytes, before = 0, own_bytes()
    engine = NativeEngine(reference, raytok.Settings(threads=1))
    for shift in range(math.ceil(1e9 / harness.size_of(texts))):
        table = str.maketrans(letters, letters[shift:] + letters[:shift])
        for at in range(0, len(texts), engines.BATCH_DOCUMENTS):
            batch = Documents(
                [t.translate(table) for t in texts[at : at + engines.BATCH_DOCUMENTS]]
            )
            engine.encode(batch, EncodeOptions(), None)
            nbytes += batch.nbytes
    del batch
    megabytes = (own_bytes() - before) / 1e6
    return {"GB of text": nbytes / 1e9, "MB": harness.target(megabytes, at_most=32)}


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--tokenizers-1", help="a Python that has tokenizers 1.0")
    arguments = parser.parse_args()
    folder, fresh = arguments.tokenizer, harness.FreshText(arguments.corpus)
    texts = [text for name in harness.CORPORA for text in harness.documents(arguments.corpus, name)]
    results = {
        "memory for a thread": memory(folder, texts),
        "10 KB pieces": long_pieces(arguments),
        "a new 100-byte prompt": short_prompts(folder, fresh),
        **decoding(folder, fresh),
        "a second load and one prompt": loading(folder),
        "two threads over one": two_threads(folder, texts),
    }
    harness.report(results, arguments.json)


if __name__ == "__main__":
    main()
