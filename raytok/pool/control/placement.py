"""Decides how many workers to start, and on which nodes, from plain numbers."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import chain, zip_longest

from raytok.errors import PoolError
from raytok.settings import MIB, Settings

_ROUNDING = 1e-6  # ten tenths of a GPU add up to less than one


@dataclass(frozen=True)
class Node:
    node_id: str
    cpus: int
    gpus: int
    free_cpus: int
    free_gpus: float
    free_memory_bytes: int


@dataclass(frozen=True)
class Seat:
    kind: str
    node_id: str
    cpus: int = 0
    gpus: float = 0
    card: int | None = None
    """Which of the node's cards a worker takes if it reserves none from Ray."""


def worker_memory_bytes(tokenizer_json_bytes: int) -> int:
    """Generous: Python and Ray, the caches, a batch in flight, and two copies of the model."""
    return 600 * MIB + 30 * tokenizer_json_bytes


def place(
    nodes: Sequence[Node],
    gpu_workers: int | None,
    cpu_workers: int | None,
    worker_bytes: int,
    settings: Settings,
    occupied: Collection[Seat] = (),
) -> list[Seat]:
    """Seats spread over the nodes, the emptiest first. A count of None fits the nodes."""
    fit = {node.node_id: node.free_memory_bytes // worker_bytes for node in nodes}
    on_gpus = [_gpu_seats(node, settings.gpu_share, occupied) for node in nodes]
    if gpu_workers is None:
        # Ray packs fractions onto one card, where a second worker would add nothing.
        packed = 0 < settings.gpu_share <= 0.5
        on_gpus = [
            seats[: min(fit[node.node_id], 1 if packed else node.gpus)]
            for node, seats in zip(nodes, on_gpus, strict=True)
        ]
    gpu_seats = _take(gpu_workers, on_gpus, occupied, "gpu")

    taken = Counter(seat.node_id for seat in gpu_seats)

    def cpu_room(node: Node) -> int:
        unspared = int(node.free_cpus - node.cpus * settings.spare_cpu_share)
        fitting = min(unspared, fit[node.node_id] - taken[node.node_id])
        return fitting if cpu_workers is None else node.free_cpus

    on_cpus = [[Seat("cpu", node.node_id, cpus=1)] * cpu_room(node) for node in nodes]
    cpu_seats = _take(cpu_workers, on_cpus, occupied, "cpu")
    # The last CPU is never reserved: with none, Ray Data and other tasks would hang.
    if cpu_seats and len(cpu_seats) == sum(node.free_cpus for node in nodes):
        cpu_seats[-1] = replace(cpu_seats[-1], cpus=0)
    return gpu_seats + cpu_seats


def last_resort(nodes: Sequence[Node]) -> Seat:
    """For a pool of default size on a cluster with no CPU to spare."""
    roomiest = max(nodes, key=lambda node: (node.free_cpus, node.free_memory_bytes))
    return Seat("cpu", roomiest.node_id)


def _gpu_seats(node: Node, share: float, occupied: Collection[Seat]) -> list[Seat]:
    if share:
        count = min(int(node.free_gpus / share + _ROUNDING), node.gpus * int(1 / share + _ROUNDING))
        return [Seat("gpu", node.node_id, gpus=share)] * count
    seats = (Seat("gpu", node.node_id, card=card) for card in range(node.gpus))
    return [seat for seat in seats if seat not in occupied]


def _take(
    count: int | None, by_node: list[list[Seat]], occupied: Collection[Seat], kind: str
) -> list[Seat]:
    """One seat from each node in turn. A node sits out a turn for each worker that it has."""
    held = Counter(seat.node_id for seat in occupied if seat.kind == kind)
    queues = [[None] * held[seats[0].node_id] + seats for seats in by_node if seats]
    seats = [seat for seat in chain.from_iterable(zip_longest(*queues)) if seat]
    if count is not None and count > len(seats):
        advice = ", or set gpu_share=0 to sit on cards that others hold" * (kind == "gpu")
        raise PoolError(
            f"{kind}_workers needs {count} free {kind.upper()}s, and the cluster has {len(seats)}; "
            f"ask for fewer, add nodes{advice}"
        )
    return seats[:count]
