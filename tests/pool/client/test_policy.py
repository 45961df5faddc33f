"""The parts of the pool that decide from plain numbers."""

from collections import Counter
from dataclasses import replace

import pytest

from benchmarks import scale
from raytok import PoolError, Settings
from raytok.datasets.backlog import Backlog, Task
from raytok.pool import intervals
from raytok.pool.client.ledger import Ledger
from raytok.pool.client.policy import Policy
from raytok.pool.control.homes import with_homes
from raytok.pool.control.placement import Node, last_resort, place
from raytok.pool.protocol import KINDS, NOMINAL_COSTS, CallId, Placement, Request, Route
from raytok.pool.worker import meter

GIB = 1 << 30
ME = 1


def route(name, node="here", **others):
    kind = name[:3]
    return Route(name, kind, node, NOMINAL_COSTS["cuda" if kind == "gpu" else "cpu"], **others)


def choose(routes, nbytes, own=(), only="auto", ledger=None, **options):
    return (
        Policy(routes, ledger or Ledger(), ME, "here", only)
        .choose(nbytes, dict(own), **options)
        .name
    )


def test_small_requests_go_to_a_cpu_and_large_ones_to_a_gpu_unless_forced():
    routes = [route("gpu"), route("cpu")]
    assert [choose(routes, size) for size in (100, 4000, 100_000)] == ["cpu", "cpu", "gpu"]
    assert (choose(routes, 100, only="gpu"), choose(routes, 10**6, only="cpu")) == ("gpu", "cpu")


def test_work_is_counted_once_whether_the_table_or_the_client_knows_of_it():
    assert choose([route("cpu1"), route("cpu2")], 100, {"cpu1": 0.01}) == "cpu2"
    assert choose([route("cpu1", backlog_s={2: 0.01}), route("cpu2")], 100) == "cpu2"
    late = [route("cpu1", backlog_s={ME: 9}), route("cpu2")]
    assert choose(late, 100, {"cpu2": 0.01}) == "cpu1"  # answered since the table was made
    assert choose(late, 100, {"cpu1": 0.001, "cpu2": 0.01}) == "cpu2"
    assert choose([route("cpu"), route("gpu")], 100, {"cpu": 0.01}) == "gpu"


def test_a_conversation_returns_to_its_worker_unless_that_one_is_busy():
    routes, cached = [route(f"cpu{n}") for n in range(50)], ("cpu7", 150_000)
    assert choose(routes, 200_000, cached=cached) == "cpu7"
    assert choose(routes, 200_000, {"cpu7": 0.05}, cached=cached) != "cpu7"


def test_silent_draining_and_failed_workers_are_used_only_when_there_is_no_other():
    silent, draining = route("cpu1", answering=False), route("cpu2", draining=True)
    assert choose([silent, draining, route("cpu3")], 100, {"cpu3": 9}) == "cpu3"
    assert choose([silent, draining], 100) == "cpu1"
    assert choose([route("gpu"), route("cpu")], 100, only="cpu", avoid=["cpu"]) == "gpu"
    assert choose([route("cpu")], 100, avoid=["cpu"]) == "cpu"


def test_the_callers_node_is_preferred_when_loads_are_equal():
    routes = [route(f"cpu{n}", f"node{n}") for n in range(50)] + [route("cpu-near")]
    assert {choose(routes, 100) for _ in range(20)} == {"cpu-near"}


def test_clients_with_one_stale_table_do_not_stampede_the_idlest_worker():
    routes = [route(f"cpu{n}", "far", backlog_s={9: n * 0.001}) for n in range(200)]
    assert max(Counter(choose(routes, 100) for _ in range(1000)).values()) < 100


def test_others_work_is_taken_to_get_done_as_the_table_ages():
    routes, own = [route("cpu1", backlog_s={2: 0.05}), route("cpu2")], {"cpu2": 0.01}
    assert [choose(routes, 100, own, age_s=age_s) for age_s in (0.01, 0.1)] == ["cpu2", "cpu1"]


def test_what_a_node_has_sent_counts_until_it_should_be_done():
    routes, times = [route("cpu1"), route("cpu2")], [100.0]
    ledger = Ledger(clock=lambda: times[-1])
    ledger.add("cpu1", 0.05)
    assert choose(routes, 100, {"cpu2": 0.01}, ledger=ledger) == "cpu2"
    for now in 100.045, 3.0:  # the second is after a boot
        times.append(now)
        assert choose(routes, 100, {"cpu2": 0.01}, ledger=ledger) == "cpu1"


def test_each_node_with_clients_is_home_to_its_share_of_workers_and_its_own_come_first():
    routes = [route(f"{kind}{node}{n}", node) for kind in KINDS for node in "abc" for n in (1, 2)]
    homes = {r.name: r.home for r in with_homes(routes, {"b": 4, "c": 2}) if r.kind == "gpu"}
    assert "".join(homes.values()) == "bbbbcc"
    assert with_homes(routes, {}) == routes


def test_only_idle_cpu_workers_on_the_same_node_lend_their_cores():
    others = [route("cpu2"), route("cpu3", "far"), route("cpu4", backlog_s={2: 1}), route("gpu")]
    policy = Policy([chosen := route("cpu1"), *others, route("cpu5")], Ledger(), ME, "here")
    assert policy.idle_beside(chosen, {"cpu5": 0.01}) == ["cpu2"]
    assert policy.idle_beside(chosen, {"cpu1": 0.01}) == policy.idle_beside(others[3], {}) == []


@pytest.mark.parametrize("client_nodes", [64, 4])
@pytest.mark.slow
def test_simulated_clients_of_512_gpus_spread_as_evenly_as_chance_and_wait_less(client_nodes):
    scenario = scale.Scenario(clients=128, client_nodes=client_nodes, table_s=0.4, load=0.7)
    ours, chance = (scale.simulate(scenario, c) for c in (scale.raytok_client, scale.random_client))
    assert ours["busiest over even share"] < 1.2 * chance["busiest over even share"]
    assert ours["p99 ms"] < chance["p99 ms"]


def test_a_worker_that_is_running_late_is_avoided_until_the_next_table(monkeypatch):
    worker = meter.Meter(NOMINAL_COSTS["cpu"], measures_costs=True)
    monkeypatch.setattr(meter, "LATE_S", -1)
    worker.arrive(CallId(5, client=2), Request("encode", None, 100))
    routes = [route("cpu1", backlog_s=worker.backlog_s()), route("cpu2")]
    assert choose(routes, 100, {"cpu2": 0.01}, age_s=2 * intervals.POLL_S) == "cpu2"


def test_the_router_of_a_large_pool_slows_down_to_stay_within_its_budget():
    assert intervals.publish_interval_s(workers=32, clients=32) == intervals.POLL_S
    assert 1024 / intervals.poll_interval_s(1024) <= intervals.MAX_CALLS_PER_S
    assert 512 * 1024 / intervals.publish_interval_s(1024, 512) <= intervals.MAX_ROUTES_PER_S


def test_costs_follow_measurements_ignore_one_outlier_and_are_forgotten(monkeypatch):
    nominal = NOMINAL_COSTS["cpu"]
    worker = meter.Meter(nominal, measures_costs=True)
    worker.ran_batch(10**6, 50.0, 50.0)
    assert worker.costs == nominal
    for _ in range(8):
        worker.ran_batch(10**6, 0.1, 0.1)
    assert worker.costs == pytest.approx((nominal.call_s, 1e-7))
    monkeypatch.setattr(meter, "COST_MEMORY_S", 0)
    assert worker.costs == nominal


def idle(name, cpus, gpus, memory_bytes=99 * GIB):
    return Node(name, cpus, gpus, cpus, gpus, memory_bytes)


def placements(nodes, gpu_workers=None, cpu_workers=None, occupied=(), **settings):
    return place(nodes, gpu_workers, cpu_workers, GIB, Settings(**settings), occupied)


def counted(placed):
    return Counter((placement.kind, placement.node_id) for placement in placed)


def test_the_default_size_takes_every_gpu_respects_memory_and_leaves_cpus():
    busy = replace(idle("busy", 16, 2), free_cpus=5, free_gpus=0.5)
    assert counted(placements([idle("roomy", 16, 2), idle("tight", 16, 1, 4 * GIB), busy])) == {
        ("gpu", "roomy"): 2,
        ("cpu", "roomy"): 2,  # the GPU workers have the other ten
        ("gpu", "tight"): 1,
        ("cpu", "tight"): 3,
        ("cpu", "busy"): 1,
    }


def test_workers_are_spread_and_the_last_cpu_is_never_reserved():
    nodes = [idle("a", 2, 0), idle("b", 2, 0)]
    assert placements(nodes, 0, 2) == [Placement("cpu", "a", cpus=1), Placement("cpu", "b", cpus=1)]
    assert counted(placements(nodes, 0, 2, occupied=[Placement("cpu", "a")] * 2)) == {
        ("cpu", "b"): 2
    }
    assert sum(placement.cpus for placement in placements(nodes, 0, 4)) == 3
    tiny = [idle("tiny", 1, 0, GIB // 2)]
    assert (placements(tiny), last_resort(tiny)) == ([], Placement("cpu", "tiny", cpus=0))


def test_a_gpu_worker_reserves_cores_but_none_that_cpu_workers_were_promised():
    def cores(node, *counts, **settings):
        return [(p.kind, p.cpus) for p in placements([node], *counts, **settings)]

    assert cores(idle("a", 16, 1)) == [("gpu", 8), *[("cpu", 1)] * 4]
    assert cores(idle("a", 16, 2)) == [("gpu", 5), ("gpu", 5), ("cpu", 1), ("cpu", 1)]
    assert cores(idle("a", 16, 1), 1, 10) == [("gpu", 2), *[("cpu", 1)] * 10]
    assert cores(idle("a", 4, 1), 1, 4)[0] == ("gpu", 0)
    assert cores(idle("a", 4, 1), 1, 0, spare_cpu_share=0) == [("gpu", 3)]
    assert cores(idle("a", 64, 1), 1, 0, gpu_share=0.25) == [("gpu", 2)]


def test_a_gpu_worker_takes_a_fraction_or_sits_on_a_card_that_is_held():
    partly_held, held = (replace(idle("a", 0, 2), free_gpus=free) for free in (0.3, 0))
    assert placements([partly_held], gpu_share=0.1) == [Placement("gpu", "a", gpus=0.1)]
    assert len(placements([partly_held], 3, gpu_share=0.1)) == 3
    assert len(placements([idle("a", 0, 2)], gpu_share=0.6)) == 2
    first, second = placements([held], gpu_share=0)
    assert (first, second) == (Placement("gpu", "a", card=0), Placement("gpu", "a", card=1))
    assert placements([held], 1, occupied=[first], gpu_share=0) == [second]


def test_a_pool_that_does_not_fit_says_what_it_lacks():
    with pytest.raises(PoolError, match=r"needs 3 free GPUs, and the cluster has 1.*gpu_share=0"):
        placements([idle("a", 2, 1)], gpu_workers=3)


def test_a_slot_stays_with_its_chain_and_an_idle_one_takes_the_far_half():
    backlog = Backlog([Task("a shard", print, 1, chain) for chain in "aaaaaab"])
    assert [backlog.take(slot) for slot in (1, 2, 1, 2, 2, 1, 1, 2)] == [0, 6, 1, 4, 5, 2, 3, None]
    backlog.put_back(4)
    assert backlog.take(1) == 4
