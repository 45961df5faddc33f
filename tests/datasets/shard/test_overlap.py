import threading

import pytest

from raytok.datasets.shard.overlap import read_ahead, write_behind


def test_reading_and_writing_go_on_while_a_batch_is_being_encoded():
    all_three, written = threading.Barrier(3, timeout=60), []

    def batches():
        yield from ("first", "second")
        all_three.wait()
        yield "third"

    def write(batch):
        if batch == "first":
            all_three.wait()
        written.append(batch)

    with write_behind(write) as submit:
        for batch in read_ahead(batches()):
            if batch == "second":
                all_three.wait()
            submit(batch)
    assert written == ["first", "second", "third"]


def test_an_error_on_either_thread_reaches_the_caller_in_its_turn():
    seen = []
    with pytest.raises(ZeroDivisionError):
        seen.extend(read_ahead(1 / n for n in (1, 2, 0)))
    assert seen == [1, 0.5]
    with pytest.raises(ZeroDivisionError), write_behind(lambda n: 1 / n) as submit:
        submit(0)
