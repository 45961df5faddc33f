"""The host's share of a call to the CUDA engine. These are host times, never a GPU's speed.

The emulator runs each job once, with an H100's job size. After that the device does nothing: a wait
returns at once, and the lane finds the recorded result where the card would have written it.
"""

import itertools
import statistics

import numpy as np
import pyarrow as pa

import raytok
from benchmarks import harness
from raytok.engines import selection
from raytok.engines.cuda import layout
from raytok.engines.cuda.emulator import EmulatedDevice

H100_MULTIPROCESSORS = 132
ROUNDS = 15
TROUBLE_EVERY = 64 * 1024


class RecordedStream:
    """Takes the place of a lane's stream."""

    def __init__(self, lane, recordings):
        self._space, self._stream, self._recordings = lane.space, lane.stream, recordings
        self._own = lane.space.outbox, lane.space.marks

    def upload(self, target, job):
        text = job[layout.JOB.itemsize :][: job[:4].view(np.int32)[0]]
        self._key = len(job), text[:256].tobytes(), text[-256:].tobytes()
        self._is_new = self._key not in self._recordings
        self._space.outbox, self._space.marks = self._recordings.get(self._key, self._own)
        if self._is_new:
            self._stream.upload(target, job)

    def replay(self, graph):
        if self._is_new:
            self._stream.replay(graph)

    def download(self, target, source):
        if self._is_new:
            self._stream.download(target, source)

    def wait(self):
        if self._is_new:
            self._stream.wait()
            outbox, marks = self._own
            self._recordings[self._key] = outbox[: 8 * self._key[0]].copy(), marks.copy()


def recorded_tokenizer(folder):
    settings = raytok.Settings()
    device = EmulatedDevice(settings, multiprocessors=H100_MULTIPROCESSORS)
    selection.find_device = lambda settings: device
    tokenizer, recordings = raytok.Tokenizer.load(folder, "cuda", settings=settings), {}
    for lane in tokenizer._core.engine.lanes.all:
        lane.stream = RecordedStream(lane, recordings)
    return tokenizer


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--nfc-tokenizer", help="one that normalizes, such as qwen3")
    arguments = parser.parse_args()
    fresh = harness.FreshText(arguments.corpus)

    def timed(folder, tokenizer, method, inputs):
        """The median seconds, once the ids have been recorded and then checked."""
        encode, on_cpu = (
            getattr(t, method) for t in (tokenizer, raytok.Tokenizer.load(folder, "cpu"))
        )
        if any(encode(given) != on_cpu(given) for given in inputs * 2):
            raise SystemExit("the ids differ")
        rounds = itertools.islice(itertools.cycle(inputs), ROUNDS * len(inputs))
        return statistics.median(harness.seconds(encode, given) for given in rounds)

    def rate(batch, folder=arguments.tokenizer, tokenizer=None):
        nbytes = batch.nbytes if isinstance(batch, pa.Array) else harness.size_of(batch)
        return nbytes / 1e9 / timed(folder, tokenizer or ours, "encode_batch", [batch])

    ours = recorded_tokenizer(arguments.tokenizer)
    prompts = [fresh.take(1_000_000) for _ in range(8)]
    texts = harness.documents(arguments.corpus, "prose")
    stretch = [fresh.take(TROUBLE_EVERY) for _ in range(500)]
    document = fresh.take(9_000_000)
    pieces = [document[at : at + 10_000] for at in range(0, len(document), 10_000)]
    prompt_ms = 1e3 * timed(arguments.tokenizer, ours, "encode", prompts)
    rates = {
        "prose, Arrow": rate(pa.array(texts, pa.large_string())),
        "prose, a list of strings": rate(texts),
        "one 9 MB document": rate(pa.array([document], pa.large_string())),
        "the same as a batch": rate(pa.array(pieces, pa.large_string())),
    }
    letters = np.random.default_rng(0).integers(97, 123, (len(stretch), 1030), np.uint8)
    long_pieces = [f"{a} {b.tobytes().decode()} end" for a, b in zip(stretch, letters, strict=True)]
    fallbacks = {"long pieces": rate(pa.array(long_pieces, pa.large_string()))}
    if folder := arguments.nfc_tokenizer:
        marked = [f"{text[:30_000]} cafe\u0301 {text[30_000:]}" for text in stretch]
        fallbacks["NFC"] = rate(
            pa.array(marked, pa.large_string()), folder, recorded_tokenizer(folder)
        )
    results = {
        "host ms for a 1 MB prompt": harness.target(prompt_ms, at_most=0.25),
        "host GB/s": rates,
        "a document's time over a batch's": harness.target(
            rates["the same as a batch"] / rates["one 9 MB document"], at_most=1.2
        ),
        "host GB/s with a fallback in every 64 KB": {
            name: harness.target(value, at_least=4) for name, value in fallbacks.items()
        },
    }
    harness.report(results, arguments.json)


if __name__ == "__main__":
    main()
