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
ROUNDS = 40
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


def arrow(texts):
    return pa.array(texts, pa.large_string())


def with_inserts(texts, inserts):
    pairs = zip(texts, inserts, strict=False)
    return arrow([f"{text[:30_000]} {insert} {text[30_000:]}" for text, insert in pairs])


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--nfc-tokenizer", help="one that normalizes, such as qwen3")
    arguments = parser.parse_args()
    fresh = harness.FreshText(arguments.corpus)

    def timed(folder, encode, inputs):
        """The median seconds for each input, once its ids have been recorded and then checked."""
        on_cpu = getattr(raytok.Tokenizer.load(folder, "cpu"), encode.__name__)
        if any(encode(given) != on_cpu(given) for given in [*inputs.values()] * 2):
            raise SystemExit("the ids differ")
        actions = {name: lambda _, given=given: encode(given) for name, given in inputs.items()}
        return harness.median_seconds(actions, range(ROUNDS))

    def rates(folder, tokenizer, batches):
        seconds = timed(folder, tokenizer.encode_batch, batches)
        return {name: arrow(batch).nbytes / 1e9 / seconds[name] for name, batch in batches.items()}

    ours = recorded_tokenizer(arguments.tokenizer)
    prompts = {number: fresh.take(1_000_000) for number in range(8)}
    prompt_s = statistics.median(timed(arguments.tokenizer, ours.encode, prompts).values())

    texts, document = harness.documents(arguments.corpus, "prose"), fresh.take(9_000_000)
    batches = {"Arrow": arrow(texts), "a list of strings": texts}
    forms = {
        "one 9 MB document": arrow([document]),
        "as a batch": arrow([document[at : at + 10_000] for at in range(0, len(document), 10_000)]),
    }
    plain, by_form = (rates(arguments.tokenizer, ours, group) for group in (batches, forms))

    stretches = [fresh.take(TROUBLE_EVERY) for _ in range(500)]
    letters = np.random.default_rng(0).integers(97, 123, (len(stretches), 1030), np.uint8)
    words = [row.tobytes().decode() for row in letters]
    long_pieces = {
        "a line of 1,030 dashes": with_inserts(stretches, itertools.repeat("-" * 1030)),
        "1,030 random letters": with_inserts(stretches, words),
    }
    fallbacks = rates(arguments.tokenizer, ours, long_pieces)
    if folder := arguments.nfc_tokenizer:
        marked = {"a combining mark": with_inserts(stretches, itertools.repeat("cafe\u0301"))}
        fallbacks |= rates(folder, recorded_tokenizer(folder), marked)

    results = {
        "host ms for a 1 MB prompt": harness.target(1e3 * prompt_s, at_most=0.25),
        "host GB/s": plain | by_form,
        "a document's time over a batch's": harness.target(
            by_form["as a batch"] / by_form["one 9 MB document"], at_most=1.2
        ),
        "host GB/s with a fallback in every 64 KB": {
            name: harness.target(value, at_least=4) for name, value in fallbacks.items()
        },
    }
    harness.report(results, arguments.json)


if __name__ == "__main__":
    main()
