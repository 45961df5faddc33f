import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa

import raytok
from raytok import Cancelled, InputError
from raytok.data.documents import Documents
from raytok.frontend.request import Prompt, Shape
from raytok.pool.worker.answers import Decode, EncodeBatch, answer
from raytok.pool.worker.batcher import Batcher, Work
from raytok.pool.worker.crashes import CrashNotes
from tests.assets import eventually, expected, settings_for
from tests.small_tokenizers import small


def test_what_queues_during_a_batch_is_the_next_batch():
    gate, batches, runners = threading.Event(), [], set()

    def run(batch):
        batches.append([work.id for work in batch])
        runners.add(threading.get_ident())
        gate.wait()
        return [work.payload for work in batch]

    batcher = Batcher(run, max_batch_bytes=100, thread=ThreadPoolExecutor(1))
    sizes = [1, 1, 1, 1, 1, 1, 500, 1]
    items = [Work(n, size, f"result {n}", alone=n == 4) for n, size in enumerate(sizes)]
    with ThreadPoolExecutor(len(items)) as threads:
        for count, item in enumerate(items):
            threads.submit(batcher.complete, item)
            eventually(lambda count=count: batches and len(batcher._queue) == count)
        batcher.cancel(2)
        gate.set()
    assert batches == [[0], [1, 3], [4], [5], [6], [7]] and len(runners) == 1
    assert isinstance(items.pop(2).result, Cancelled)
    assert all(item.result == item.payload for item in items)


def test_concurrent_requests_share_a_launch_and_a_bad_one_fails_alone():
    core = raytok.Tokenizer.load(small("plain"), settings=settings_for("emulator"))._core
    shape, texts = Shape.of(core.spec), ["the", "tide", "is in"]
    wanted = expected(small("plain"), texts)
    assert answer(core, [Prompt.of(text, shape) for text in texts]) == wanted
    batches = [EncodeBatch(Documents.of(part), shape) for part in (texts[:1], pa.array(texts[1:]))]
    assert [rows.to_pylist() for rows in answer(core, batches)] == [wanted[:1], wanted[1:]]
    assert core.metrics()["calls"]["cuda"] == 2

    bad = EncodeBatch(Documents.of(pa.array([b"\xff"])), shape)
    decode = Decode(np.array(wanted[0], np.int32), True)
    first, error, text = answer(core, [batches[0], bad, decode])
    assert (first.to_pylist(), text) == (wanted[:1], "the")
    assert isinstance(error, InputError) and "item 0" in str(error)


def test_crash_notes_count_only_what_was_running():
    name = uuid.uuid4().hex
    for running in ([1, 2, 3], [2], []):
        CrashNotes(name).running(running)
    notes = CrashNotes(name)
    notes.remove()
    assert [notes.crashes(request) for request in (1, 2, 4)] == [1, 2, 0]
