"""Hands a worker's metrics to Ray, whose agent on each node serves them to Prometheus."""

from typing import Any

from ray.util import metrics

from raytok.pool.meter import quantiles

_LABELLED_COUNTERS = {
    "calls": ("engine", "Calls to an engine"),
    "bytes": ("engine", "Input bytes finished"),
    "tokens": ("engine", "Token ids produced"),
    "fallbacks": ("reason", "Calls that left work to the next engine down"),
}


class Exporter:
    """Works from totals, now and then, so that a request pays nothing for it."""

    def __init__(self, pool: str, worker: str) -> None:
        self._tags = {"pool": pool, "worker": worker}
        self._instruments: dict[str, Any] = {}
        self._totals: dict[tuple[str, ...], int] = {}

    def export(self, report: dict[str, Any]) -> None:
        self._count("requests", "Requests answered", report["requests"])
        for name, (label, description) in _LABELLED_COUNTERS.items():
            for value, total in report[name].items():
                self._count(name, description, total, **{label: value})
        for cache, counts in report["cache"].items():
            for outcome in ("hits", "misses"):
                self._count(
                    f"cache_{outcome}", "Prefix cache look-ups", counts[outcome], cache=cache
                )
        self._set("queue_depth", "Requests held", report["queue_depth"])
        for quantile, seconds in quantiles(report["latencies_s"]).items():
            self._set("latency_seconds", "Time in the worker, lately", seconds, quantile=quantile)

    def _count(self, name: str, description: str, total: int, **labels: str) -> None:
        key = (name, *labels.values())
        earlier, self._totals[key] = self._totals.get(key, 0), total
        if growth := total - earlier if total >= earlier else total:  # lower after a reset
            self._instrument(metrics.Counter, name, description, labels).inc(
                growth, self._tags | labels
            )

    def _set(self, name: str, description: str, value: float, **labels: str) -> None:
        self._instrument(metrics.Gauge, name, description, labels).set(value, self._tags | labels)

    def _instrument(self, kind: type, name: str, description: str, labels: dict[str, str]) -> Any:
        if name not in self._instruments:
            self._instruments[name] = kind(f"raytok_{name}", description, (*self._tags, *labels))
        return self._instruments[name]
