"""A worker that is alive and does nothing, as on a swapping node or in a hung driver call."""

import asyncio
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pyarrow as pa
import pytest
import ray
from ray.exceptions import TaskCancelledError

from raytok import Pool, Settings
from raytok.core.prompt import Prompt
from raytok.engines.options import EncodeOptions
from raytok.pool.protocol import Request
from tests.assets import eventually, expected
from tests.hard_text import prose
from tests.jobs import parts, run, write_jsonl
from tests.pool.pools import await_whole, busy_workers, holding
from tests.server.servers import serving
from tests.small_tokenizers import small

pytestmark = [pytest.mark.usefixtures("cluster"), pytest.mark.timeout(120)]

TEXTS = [prose(2000, seed) for seed in range(40)]


def pids(pool):
    return {worker["pid"] for worker in pool.metrics()["workers"]}


@pytest.fixture(scope="module")
def pool():
    with Pool(small("plain"), 0, 2, settings=Settings(local_bytes=0, lost_timeout_s=1)) as pool:
        yield pool


@pytest.fixture
def frozen(pool):
    """Both workers, so that no call can miss them. Afterwards both must have been replaced."""
    await_whole(pool, 2)
    victims = pids(pool)
    for pid in victims:
        os.kill(pid, signal.SIGSTOP)
    yield
    await_whole(pool, 2)
    assert not victims & pids(pool)
    eventually(lambda: not any(os.path.exists(f"/proc/{pid}") for pid in victims))


def test_async_calls_finish(pool, frozen):
    async def encode_all():
        return await asyncio.gather(*map(pool.encode_async, TEXTS))

    assert asyncio.run(encode_all()) == expected(small("plain"), TEXTS)


def test_only_the_refs_at_a_frozen_worker_may_be_given_up(pool):
    await_whole(pool, 2)
    victim, other = pool.metrics()["workers"]
    os.kill(victim["pid"], signal.SIGSTOP)
    dispatcher, wanted = pool._dispatcher, expected(small("plain"), TEXTS)
    prompts = [Prompt.of(text, EncodeOptions.of(pool._spec)) for text in TEXTS]
    stuck, free = (
        [dispatcher.send_to(route, Request("encode", each, each.nbytes)).ref for each in prompts]
        for route in (dispatcher.policy.routes[worker["name"]] for worker in (victim, other))
    )
    assert ray.get(free) == wanted
    for ref, ids in zip(stuck, wanted, strict=True):
        with suppress(TaskCancelledError):  # unless its worker's restart came first
            assert ray.get(ref) == ids
    dispatcher.wait_until_idle()  # as `close` does
    await_whole(pool, 2)
    assert victim["pid"] not in pids(pool)
    assert ray.get(list(map(pool.encode, TEXTS))) == wanted


def test_a_table_and_a_file_job_finish_on_the_other_worker(tmp_path):
    source, table = write_jsonl(tmp_path / "in.jsonl", TEXTS), pa.table({"text": TEXTS})
    run(source, tmp_path / "unbroken", shard_bytes=5000)
    with Pool(small("plain"), 0, 2, settings=Settings(local_bytes=0, lost_timeout_s=3)) as pool:
        os.kill(min(pids(pool)), signal.SIGSTOP)
        chunks = pa.Table.from_batches(table.to_batches(2))
        assert pool.encode_dataset(chunks)["input_ids"].to_pylist() == expected(
            small("plain"), TEXTS
        )
        await_whole(pool, 2)
        os.kill(min(pids(pool)), signal.SIGSTOP)
        pool.encode_files(source, tmp_path / "out", shard_bytes=5000)
    assert parts(tmp_path / "out") == parts(tmp_path / "unbroken")


def test_async_calls_leave_a_frozen_worker_long_before_it_is_restarted():
    async def encode_all(texts):
        return await asyncio.gather(*map(pool.encode_async, texts))

    texts, calls = [*TEXTS, *(prose(300_000, seed) for seed in range(3))], []
    with Pool(small("plain"), 0, 2, settings=Settings(local_bytes=0, lost_timeout_s=1000)) as pool:
        dispatcher, (first, second) = pool._dispatcher, pool.metrics()["workers"]
        choose, route = dispatcher.choose, dispatcher.policy.routes[first["name"]]
        dispatcher.choose = lambda *a: choose(*a) if dispatcher.is_stalled(route.name) else route
        dispatcher.on_send = calls.append
        os.kill(first["pid"], signal.SIGSTOP)
        assert asyncio.run(encode_all(texts)) == expected(small("plain"), texts)
        assert {call.worker for call in calls} == {first["name"], second["name"]}
        assert pool._client.local is None
        os.kill(second["pid"], signal.SIGSTOP)
        assert asyncio.run(encode_all(texts)) == expected(small("plain"), texts)
        assert pool._client.local is not None


def test_close_gives_up_on_a_request_that_never_ends(pool, caplog):
    await_whole(pool, 2)
    client = Pool._join(pool._deployment.store.namespace)
    with holding(pool):
        client.encode("hold")
        client.close()
    assert "gave up on 1 requests after 4 s" in caplog.text


def test_a_worker_that_is_only_busy_is_left_alone(pool):
    await_whole(pool, 2)
    eventually(lambda: not busy_workers(pool))  # with what Ray has sent again after a restart
    with holding(pool):
        held = pool.encode("hold")
        [busy] = eventually(lambda: len(workers := busy_workers(pool)) == 1 and workers)
        [other] = pids(pool) - {busy["pid"]}
        os.kill(other, signal.SIGSTOP)  # the clock: once it is replaced, the timeout has passed
        eventually(lambda: not os.path.exists(f"/proc/{other}"))
        await_whole(pool, 2)
    assert [ray.get(held)] == expected(small("plain"), ["hold"]) and busy["pid"] in pids(pool)


def test_a_server_ends_on_sigterm_with_a_request_at_a_frozen_worker():
    settings = Settings(local_bytes=0, lost_timeout_s=1)
    with Pool(small("plain"), 0, 1, name="ice", settings=settings) as pool:
        with serving("--name", "ice") as (process, client), ThreadPoolExecutor(1) as thread:
            with holding(pool):
                request = thread.submit(client.post, "/tokenize", json={"prompt": "hold"})
                os.kill(eventually(lambda: busy_workers(pool))[0]["pid"], signal.SIGSTOP)
            process.terminate()
            assert [request.result().json()["tokens"]] == expected(small("plain"), ["hold"])
            assert process.wait() == 0
        pool.shutdown()
