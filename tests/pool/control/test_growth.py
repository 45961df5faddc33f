"""Nodes that join a running cluster, and cards that are shared with a model server."""

import json
import os
import subprocess
import sys

import pytest
import ray
from ray.cluster_utils import Cluster

from raytok import Pool, PoolError
from tests.assets import eventually, expected, settings_for
from tests.hard_text import prose
from tests.jobs import read_ids, write_jsonl
from tests.pool.pools import await_whole, in_workers, kill, router_pid, served_by
from tests.small_tokenizers import small

pytestmark = pytest.mark.slow

MEMORY = {"memory": 8 << 30, "object_store_memory": 100 << 20}


@pytest.fixture(scope="module")
def cluster():
    head = {"num_cpus": 2, "include_dashboard": False, **MEMORY}
    cluster = Cluster(initialize_head=True, head_node_args=head)
    ray.init(cluster.address, log_to_driver=False)
    yield cluster
    ray.shutdown()
    cluster.shutdown()


@pytest.fixture(autouse=True)
def only_the_head_is_left(cluster):
    yield
    for node in list(cluster.worker_nodes):
        cluster.remove_node(node)
    eventually(lambda: sum(node["Alive"] for node in ray.nodes()) == 1)
    eventually(lambda: ray.available_resources().get("CPU") == 2)


def places(pool):
    return sorted((worker["kind"], worker["node_id"]) for worker in pool.metrics()["workers"])


def raytok(cluster, *arguments):
    command = [sys.executable, "-m", "raytok", *map(str, arguments), "--address", cluster.address]
    return subprocess.check_output(command, text=True)


def assert_a_gpu_encodes(pool, seed=0):
    text, before = prose(300_000, seed), pool.metrics()["bytes"]["cuda"]
    assert [ray.get(pool.encode_batch([text]))[0].as_py()] == expected(small("plain"), [text])
    assert pool.metrics()["bytes"]["cuda"] - before == len(text)


def test_a_pool_of_default_size_staffs_a_new_node_and_callers_prefer_their_own(cluster):
    head = cluster.head_node.node_id
    with Pool(small("plain"), settings=settings_for("emulator")) as pool:
        assert places(pool) == [("cpu", head)]
        new = cluster.add_node(num_cpus=2, num_gpus=1, resources={"new": 1}, **MEMORY).node_id
        await_whole(pool, 3)
        assert places(pool) == sorted([("cpu", head), ("cpu", new), ("gpu", new)])
        assert_a_gpu_encodes(pool)

        def ask(pool):
            return [ray.get(pool.encode("the tide")).tolist() for _ in range(5)]

        there = ray.remote(num_cpus=0, resources={"new": 1})(ask)
        nodes = {worker["name"]: worker["node_id"] for worker in pool.metrics()["workers"]}
        for node, action in (head, lambda: ask(pool)), (new, lambda: ray.get(there.remote(pool))):
            assert [nodes[name] for name in served_by(pool, action)] == [node]


def test_a_named_pool_grows_without_its_creator_but_not_past_a_count(cluster):
    program = "import sys, raytok; raytok.Pool(sys.argv[1], name='tides', address=sys.argv[2])"
    subprocess.run(
        [sys.executable, "-c", program, small("plain"), cluster.address],
        env=os.environ | {"RAYTOK_CUDA_EMULATOR": "1"},
        check=True,
    )
    pool = Pool.connect("tides")
    try:
        pool.resize(cpu_workers=1)
        kill(router_pid(pool))
        new = cluster.add_node(num_cpus=4, num_gpus=1, **MEMORY).node_id
        await_whole(pool, 2)
        assert places(pool) == [("cpu", cluster.head_node.node_id), ("gpu", new)]
        assert_a_gpu_encodes(pool)

        summary, _, cpu, gpu = raytok(cluster, "status", "tides").splitlines()
        assert summary == f"tides: {small('plain')}, 2 workers, 0 queued, 1 answered"
        assert cpu.split()[3:8] == ["cpu", "-", "0", "0", "0.0"]
        assert gpu.split()[2:8] == [new[:8], "cuda-emulated", "0", "0", "1", "0.3"]
        report = json.loads(raytok(cluster, "status", "tides", "--json"))
        assert (report["bytes"]["cuda"], report["silent_workers"]) == (300_000, [])
    finally:
        pool.shutdown()


def test_workers_share_cards_with_a_model_server(cluster):
    @ray.remote(num_cpus=0, num_gpus=0.75)
    class ModelServer:
        pass

    def cards(pool):
        return sorted(in_workers(pool, lambda _: os.environ["CUDA_VISIBLE_DEVICES"]))

    def add_node():
        variables = {"CUDA_VISIBLE_DEVICES": "5,3"}
        return cluster.add_node(num_cpus=0, num_gpus=2, env_vars=variables, **MEMORY)

    node, servers = add_node(), [ModelServer.remote() for _ in range(2)]
    ray.get([server.__ray_ready__.remote() for server in servers])
    eventually(lambda: ray.available_resources()["GPU"] == 0.5)
    with pytest.raises(PoolError, match="gpu_share=0"):
        Pool(small("plain"), 1, 0, settings=settings_for("emulator", schedule_timeout_s=0.1))

    with Pool(small("plain"), 2, 0, settings=settings_for("emulator", gpu_share=0.25)) as pool:
        eventually(lambda: "GPU" not in ray.available_resources())
        assert cards(pool) == ["3", "5"]
        assert_a_gpu_encodes(pool)

        with Pool(small("plain"), 1, 0, settings=settings_for("emulator", gpu_share=0)) as guest:
            guest.resize(gpu_workers=2)
            assert cards(guest) == ["3", "5"]
            assert_a_gpu_encodes(guest)

            cluster.remove_node(node)
            eventually(lambda: not guest._deployment.workers.names())
            replacement = add_node().node_id
            eventually(lambda: places(guest) == [("gpu", replacement)] * 2)
            assert cards(guest) == ["3", "5"]


def test_the_file_job_runs_on_the_cluster_at_an_address_and_leaves_no_worker(cluster, tmp_path):
    cluster.add_node(num_cpus=2, **MEMORY)
    source = write_jsonl(tmp_path / "in.jsonl", texts := [prose(2000, n) for n in range(50)])
    flags = "-t", small("plain"), "-o", tmp_path / "out", "--shard-bytes", 9000
    raytok(cluster, "encode", source, *flags)
    assert read_ids(tmp_path / "out") == expected(small("plain"), texts)
    assert ray.util.list_named_actors(all_namespaces=True) == []
