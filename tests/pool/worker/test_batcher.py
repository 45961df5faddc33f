import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest

import raytok
from raytok import Cancelled, InputError
from raytok.core.prompt import Prompt
from raytok.data.documents import Documents
from raytok.engines.options import EncodeOptions
from raytok.pool.protocol import Request
from raytok.pool.worker.answers import answer
from raytok.pool.worker.batcher import Batcher, Work
from raytok.pool.worker.crashes import CrashRecord
from tests.assets import eventually, expected, settings_for
from tests.small_tokenizers import small


def test_what_queues_during_a_batch_is_the_next_batch():
    gate, batches, calls = threading.Event(), [], []

    def run(batch):
        batches.append([work.id for work in batch])
        gate.wait()
        return [work.request for work in batch]

    batcher = Batcher(run, max_batch_bytes=100, thread=ThreadPoolExecutor(1))
    sizes = [1, 1, 1, 1, 1, 1, 500, 1]
    items = [Work(n, size, f"result {n}", alone=n == 4) for n, size in enumerate(sizes)]
    with ThreadPoolExecutor(len(items)) as threads:
        for count, item in enumerate(items):
            calls.append(threads.submit(batcher.complete, item))
            eventually(lambda count=count: batches and len(batcher._queue) == count)
        batcher.cancel(2)
        gate.set()
    assert batches == [[0], [1, 3], [4], [5], [6], [7]]
    assert isinstance(calls.pop(2).result(), Cancelled)
    assert [call.result() for call in calls] == [f"result {n}" for n in range(8) if n != 2]


@pytest.mark.slow
def test_concurrent_requests_share_a_launch_and_a_bad_one_fails_alone():
    core = raytok.Tokenizer.load(small("plain"), settings=settings_for("emulator"))._core
    options, texts = EncodeOptions.of(core.spec), ["the", "tide", "is in"]
    wanted = expected(small("plain"), texts)
    assert (
        answer(core, [Request("encode", Prompt.of(text, options), 0) for text in texts]) == wanted
    )
    batches = [
        Request("encode_batch", Documents.of(part), 0, options)
        for part in (texts[:1], pa.array(texts[1:]))
    ]
    assert [rows.to_pylist() for rows in answer(core, batches)] == [wanted[:1], wanted[1:]]
    assert core.metrics()["calls"]["cuda"] == 2

    bad = Request("encode_batch", Documents.of(pa.array([b"\xff"])), 0, options)
    decode = Request("decode", np.array(wanted[0], np.int32), 0, True)
    first, error, text = answer(core, [batches[0], bad, decode])
    assert (first.to_pylist(), text) == (wanted[:1], "the")
    assert isinstance(error, InputError) and "item 0" in str(error)


def test_crash_record_count_only_what_was_running():
    name = uuid.uuid4().hex
    for running in ([1, 2, 3], [2], []):
        CrashRecord(name).running(running)
    record = CrashRecord(name)
    record.remove()
    assert [record.count(request) for request in (1, 2, 4)] == [1, 2, 0]
