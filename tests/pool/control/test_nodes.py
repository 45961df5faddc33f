"""A cluster of several nodes, each a set of processes on this machine, that loses one."""

import pytest
import ray
from ray.cluster_utils import Cluster
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raytok import Pool
from raytok.pool.pool import client_of
from tests.assets import eventually, expected, settings_for
from tests.hard_text import prose
from tests.jobs import parts, run, write_jsonl
from tests.pool.pools import await_whole, holding
from tests.small_tokenizers import small

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def nodes():
    cluster = Cluster(
        initialize_head=True, head_node_args={"num_cpus": 2, "include_dashboard": False}
    )
    others = [cluster.add_node(num_cpus=0, num_gpus=1)]
    ray.init(cluster.address, log_to_driver=False)
    yield cluster, others
    ray.shutdown()
    cluster.shutdown()


@pytest.fixture(scope="module")
def pool(nodes):
    with Pool(small("plain"), 1, 1, settings=settings_for("emulator", lost_timeout_s=5)) as pool:
        yield pool


def restore(nodes, pool):
    cluster, others = nodes
    others.append(cluster.add_node(num_cpus=0, num_gpus=1))
    await_whole(pool, 2)


def test_a_rank_on_another_node_reads_the_same_ids(nodes, pool):
    assert len({worker["node_id"] for worker in pool.metrics()["workers"]}) == 2
    text, read = prose(400_000), ray.remote(num_cpus=0)(lambda ids: ids.tolist())
    ref = pool.encode(text)
    for node in ray.nodes():
        there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        assert [ray.get(read.options(scheduling_strategy=there).remote(ref))] == expected(
            small("plain"), [text]
        )


def test_a_lost_node_fails_its_refs_in_time_is_avoided_and_its_worker_returns(nodes, pool):
    cluster, others = nodes
    with holding(pool, "gpu"):
        stranded, text = pool.encode("hold " + prose(900_000)), prose(900_000, seed=1)
        cluster.remove_node(others.pop(), allow_graceful=False)

    eventually(lambda: [route.kind for route in pool._dispatcher.policy.usable] == ["cpu"], 30)
    eventually(lambda: client_of(pool).live_workers() == 1)
    assert [ray.get(pool.encode(text))] == expected(small("plain"), [text])
    with pytest.raises(RayError) as failure:
        ray.get(stranded, timeout=60)
    assert not isinstance(failure.value, TimeoutError)

    restore(nodes, pool)
    ray.get(pool.encode(prose(900_000, seed=2)))
    assert pool.metrics()["bytes"]["cuda"] == 900_000


def test_a_node_lost_mid_job_changes_no_byte(nodes, pool, tmp_path):
    cluster, others = nodes
    source = write_jsonl(tmp_path / "in.jsonl", [prose(2000, seed) for seed in range(1000)])

    def lose_the_node(done, total):
        if others and done > total / 4:
            cluster.remove_node(others.pop(), allow_graceful=False)

    pool.encode_files(source, tmp_path / "out", shard_bytes=50_000, progress=lose_the_node)
    run(source, tmp_path / "unbroken", shard_bytes=50_000)
    assert not others and parts(tmp_path / "out") == parts(tmp_path / "unbroken")
    restore(nodes, pool)
