"""A worker's measurements of itself: what it holds, what its work costs, and how long it takes."""

import math
import statistics
import threading
import time
from collections import defaultdict, deque
from typing import Any, NamedTuple

from raytok.pool.intervals import POLL_S
from raytok.pool.metrics import quantiles
from raytok.pool.protocol import CallId, Costs, Request

SMALL_BYTES = 1024
LARGE_BYTES = 64 * 1024
COST_SAMPLES = 9
COST_MEMORY_S = 30.0
"""Costs are forgotten, or a worker that once looked slow would never get to show otherwise."""
LATE_S = 0.1
LATE_MARGIN_S = 3 * POLL_S
"""Clients take a table's age off its backlogs. A late call must still show at the next table."""
LATENCY_SAMPLES = 4096
LOAD_MEMORY_S = 2.0


class _Held(NamedTuple):
    client: int
    requests: int
    nbytes: int
    since: float
    share: float
    """Of the worker."""
    behind: float


class Meter:
    def __init__(self, nominal: Costs, measures_costs: bool, job_slots: int = 1) -> None:
        self._nominal, self._measures_costs, self._job_slots = nominal, measures_costs, job_slots
        self._load, self._load_at = 0.0, time.monotonic()
        self._lock = threading.Lock()
        self._held: dict[CallId, _Held] = {}
        self._call_samples: deque[tuple[float, float]] = deque(maxlen=COST_SAMPLES)
        self._byte_samples: deque[tuple[float, float]] = deque(maxlen=COST_SAMPLES)
        self.reset()

    def reset(self) -> None:
        self.requests = self.batches = 0
        self._latencies_s: deque[float] = deque(maxlen=LATENCY_SAMPLES)

    def arrive(self, call_id: CallId, request: Request) -> None:
        share = 1 / self._job_slots if request.operation == "run_task" else 1
        self._held[call_id] = _Held(
            call_id.client, request.prompts, request.nbytes, time.monotonic(), share, request.behind
        )

    def leave(self, call_id: CallId) -> None:
        with self._lock:
            if held := self._held.pop(call_id, None):
                self.requests += held.requests
                self._latencies_s.append(time.monotonic() - held.since)

    def ran_batch(self, nbytes: int, wall_s: float, cpu_s: float) -> None:
        self.batches += 1
        if self._measures_costs and nbytes <= SMALL_BYTES:
            # Most of a small call's wall time can be spent waiting for the GIL.
            self._call_samples.append((time.monotonic(), cpu_s))
        elif self._measures_costs and nbytes >= LARGE_BYTES:
            self._byte_samples.append((time.monotonic(), wall_s / nbytes))

    @property
    def costs(self) -> Costs:
        def typical(samples: deque[tuple[float, float]], nominal: float) -> float:
            """The nominal cost stands in for samples that are missing or too old."""
            recent = [cost for at, cost in samples.copy() if time.monotonic() - at < COST_MEMORY_S]
            return statistics.median(recent + [nominal] * (COST_SAMPLES - len(recent)))

        return Costs(*map(typical, (self._call_samples, self._byte_samples), self._nominal))

    def backlog_s(self) -> dict[int, float]:
        costs, backlog = self.costs, defaultdict[int, float](float)
        calls = list(self._held.values())
        for held in calls:
            backlog[held.client] += costs.seconds(held.nbytes)
        if calls and self._measures_costs:
            # A call that has already taken long will probably take as long again.
            oldest = calls[0]
            if (age_s := time.monotonic() - oldest.since) > LATE_S:
                backlog[oldest.client] = max(backlog[oldest.client], age_s + LATE_MARGIN_S)
        return dict(backlog)

    def load(self) -> float:
        """A running mean of what it holds, whenever it is asked."""
        calls = list(self._held.values())
        level = sum(held.share for held in calls)
        level += max((held.share * held.behind for held in calls), default=0)  # the same ones
        elapsed_s = (now := time.monotonic()) - self._load_at
        self._load += (level - self._load) * -math.expm1(-elapsed_s / LOAD_MEMORY_S)
        self._load_at = now
        return round(self._load, 2)

    def report(self) -> dict[str, Any]:
        with self._lock:
            latencies = list(self._latencies_s)
        return {
            "requests": self.requests,
            "batches": self.batches,
            "queue_depth": sum(held.requests for held in list(self._held.values())),
            "latency_s": quantiles(latencies),
            "latencies_s": latencies,
        }
