import pytest

from raytok import SettingsError
from raytok.pool.control.placement import Node, first_to_go, room
from raytok.pool.control.sizes import Need, checked_sizes, fewest
from raytok.pool.protocol import NOMINAL_COSTS, CallId, Placement, Request, Route
from raytok.pool.worker import meter


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        ({"cpu_workers": 3, "max_cpu_workers": 2}, "cpu_workers is 3, which is over max_cpu_w"),
        ({"max_gpu_workers": 1.5}, "max_gpu_workers is 1.5; expected None or a whole number"),
        ({"gpu_workers": 0, "max_cpu_workers": 0}, "a pool needs a worker"),
    ],
)
def test_a_size_that_cannot_be_is_refused(counts, message):
    with pytest.raises(SettingsError, match=message):
        checked_sizes(**counts)


def test_an_idle_pool_keeps_the_number_that_was_given_and_at_least_one_worker():
    def kept(*counts):
        return [fewest(checked_sizes(*counts, 9, 9), kind) for kind in ("gpu", "cpu")]

    assert (kept(None, None), kept(None, 0), kept(2, 0)) == ([0, 1], [1, 0], [2, 0])


def test_a_queue_calls_for_workers_and_mere_work_does_not():
    assert Need(60).workers([1, 1], [], now=0) == 2
    assert Need(60).workers([3, 1.5], [], now=0) == 5
    assert (Need(60).workers([], [1], now=0), Need(60).workers([], [2], now=0)) == (0, 1)


def test_workers_go_only_once_they_have_not_been_needed_for_the_whole_timeout():
    need, idle, light = Need(60), [0] * 8, [0.2] * 8
    looks = {0: idle, 59: light, 61: idle, 118: idle, 120: idle}
    assert [need.workers(loads, [], now) for now, loads in looks.items()] == [8, 8, 4, 4, 0]
    assert need.workers([0] * 9, [], now=121) == 9  # one has just been added


def test_a_workers_load_counts_the_shards_that_wait_in_the_client(monkeypatch):
    monkeypatch.setattr(meter, "LOAD_MEMORY_S", 1e-12)
    worker = meter.Meter(NOMINAL_COSTS["cuda"], True, job_slots=2)
    for number in 1, 2:
        worker.arrive(CallId(number, 7), Request("run_task", None, 100, behind=10))
    assert worker.load() == 6
    for number in 1, 2:
        worker.leave(CallId(number, 7))
    assert worker.load() == 0


def test_workers_go_node_by_node_and_those_beside_the_caller_last():
    nodes = {"cpu-1": "here", "cpu-2": "full", "cpu-3": "thin", "cpu-4": "full", "gpu-5": "full"}
    routes = [Route(name, name[:3], node, NOMINAL_COSTS["cpu"]) for name, node in nodes.items()]
    order = first_to_go([*routes, Route.unheard_of("cpu-6")], "cpu", "here")
    assert order == ["cpu-6", "cpu-3", "cpu-2", "cpu-4", "cpu-1"]


def test_growth_uses_no_card_twice_nor_the_cpu_that_stays_free():
    nodes = [Node("a", 4, 2, 1, 0, 0), Node("b", 4, 0, 2, 0, 0)]
    assert room(nodes, 1, []) == (0, 3)
    assert room(nodes, 0, [Placement("gpu", "a", card=1), Placement("cpu", "a")]) == (1, 2)
