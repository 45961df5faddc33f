"""How many workers of a kind a pool is to have, from plain numbers."""

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from raytok.errors import SettingsError
from raytok.options import option

QUEUED_LOAD = 1.25
"""Workers whose mean load is above this have had a queue for some seconds."""
ROOMY_LOAD = 0.5
"""A pool shrinks no further than would give its workers this load."""


class Size(NamedTuple):
    number: int | None
    """None: as many as fit."""
    most: int | None = None
    """With this, the size follows the load, and does not go below `number`."""


Sizes = dict[str, Size]
"""By kind: "gpu" and "cpu"."""


def checked_sizes(
    gpu_workers: int | None = None,
    cpu_workers: int | None = None,
    max_gpu_workers: int | None = None,
    max_cpu_workers: int | None = None,
) -> Sizes:
    sizes = {"gpu": Size(gpu_workers, max_gpu_workers), "cpu": Size(cpu_workers, max_cpu_workers)}
    for kind, (count, most) in sizes.items():
        name, max_name = option(f"{kind}_workers"), option(f"max_{kind}_workers")
        for each, number in (name, count), (max_name, most):
            if number is not None and (type(number) is not int or number < 0):
                raise SettingsError(
                    f"{each} is {number!r}; expected None or a whole number, 0 or more"
                )
        if most is not None and (count or 0) > most:
            raise SettingsError(f"{name} is {count}, which is over {max_name}, {most}")
        if most == 0:
            sizes[kind] = Size(0, 0)
    if sizes["gpu"].number == sizes["cpu"].number == 0:
        raise SettingsError("gpu_workers and cpu_workers are both 0; a pool needs a worker")
    return sizes


def fewest(sizes: Sizes, kind: str) -> int:
    """What a pool that is idle keeps."""
    count = sizes[kind].number
    return int(kind == "cpu" or sizes["cpu"].number == 0) if count is None else count


def has_queue(loads: Sequence[float]) -> bool:
    return sum(loads) > QUEUED_LOAD * len(loads)


class Need:
    """What one kind's workers have to do. It rises at once, and falls after `idle_timeout_s`."""

    def __init__(self, idle_timeout_s: float) -> None:
        self._idle_timeout_s = idle_timeout_s
        self._kept: deque[tuple[float, int]] = deque()
        self._count = 0

    def workers(self, loads: Sequence[float], others: Sequence[float], now: float) -> int:
        """`loads` has one number for each worker of the kind, and `others` for the other kind."""
        count, is_queued = len(loads), has_queue(loads or others)
        in_use = math.ceil(sum(loads) / ROOMY_LOAD) or has_queue(others)
        self._kept.append((now, count if count > self._count else in_use))  # new ones get time
        self._count = count
        while self._kept[0][0] < now - self._idle_timeout_s:
            self._kept.popleft()
        if is_queued:
            return max(math.ceil(sum(loads)), 1)
        return min(count, max(kept for _, kept in self._kept))
