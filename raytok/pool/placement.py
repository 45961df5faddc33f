"""Decides how many workers to start, and on which nodes, from plain numbers."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from raytok.errors import PoolError
from raytok.settings import MIB


@dataclass(frozen=True)
class Node:
    """What is free on one node."""

    node_id: str
    cpus: int
    gpus: int
    memory_bytes: int


@dataclass(frozen=True)
class Seat:
    kind: str
    node_id: str
    cpus: int


def worker_memory_bytes(tokenizer_json_bytes: int) -> int:
    """Generous: Python and Ray, the caches, a batch in flight, and two copies of the model."""
    return 600 * MIB + 30 * tokenizer_json_bytes


def place(
    nodes: Sequence[Node],
    gpu_workers: int | None,
    cpu_workers: int | None,
    worker_bytes: int,
    spare_cpu_share: float,
) -> list[Seat]:
    """Seats spread over the nodes. A count of None fits the cluster."""
    fit = {node.node_id: node.memory_bytes // worker_bytes for node in nodes}
    gpus = {node.node_id: node.gpus for node in nodes}
    if gpu_workers is None:
        gpu_seats = _spread({name: min(count, fit[name]) for name, count in gpus.items()})
    else:
        gpu_seats = _take(gpu_workers, _spread(gpus), "gpu")

    cpus = {node.node_id: node.cpus for node in nodes}
    if cpu_workers is None:
        taken = Counter(gpu_seats)
        cpu_seats = _spread(
            {
                n: min(int(count * (1 - spare_cpu_share)), fit[n] - taken[n])
                for n, count in cpus.items()
            }
        ) or [max(nodes, key=lambda node: (node.cpus, node.memory_bytes)).node_id]
    else:
        cpu_seats = _take(cpu_workers, _spread(cpus), "cpu")

    # The cluster's last CPU is never reserved: with none, Ray Data and other tasks would hang.
    reservable = sum(cpus.values()) - 1
    return [Seat("gpu", node_id, 0) for node_id in gpu_seats] + [
        Seat("cpu", node_id, int(index < reservable)) for index, node_id in enumerate(cpu_seats)
    ]


def _spread(room: dict[str, int]) -> list[str]:
    """Each node's name as often as it has room, taking the nodes in turn."""
    rounds = range(max(room.values(), default=0))
    return [name for taken in rounds for name, count in room.items() if count > taken]


def _take(count: int, seats: list[str], kind: str) -> list[str]:
    if count > len(seats):
        raise PoolError(
            f"{kind}_workers needs {count} free {kind.upper()}s, and the cluster has {len(seats)}; "
            "ask for fewer, or add nodes"
        )
    return seats[:count]
