"""A worker's metrics as Prometheus series, and their way to Ray's agent, which serves them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ray.util import metrics

_LABELLED_COUNTERS = {
    "calls": ("engine", "Calls to an engine"),
    "bytes": ("engine", "Input bytes finished"),
    "tokens": ("engine", "Token ids produced"),
    "fallbacks": ("reason", "Calls that left work to the next engine down"),
}


class Sample(NamedTuple):
    name: str
    description: str
    value: float
    labels: dict[str, str]
    is_counter: bool = True


def samples(report: dict[str, Any]) -> Iterator[Sample]:
    """Of a worker's report, or of `Tokenizer.metrics`."""
    for name, (label, description) in _LABELLED_COUNTERS.items():
        for value, total in report[name].items():
            yield Sample(name, description, total, {label: value})
    for cache, counts in report["cache"].items():
        for kind in ("hits", "misses"):
            yield Sample(f"cache_{kind}", "Prefix cache look-ups", counts[kind], {"cache": cache})
    if "requests" in report:
        yield Sample("requests", "Requests answered", report["requests"], {})
        yield Sample("queue_depth", "Requests held", report["queue_depth"], {}, is_counter=False)
        for quantile, seconds in report["latency_s"].items():
            labels = {"quantile": quantile}
            yield Sample("latency_seconds", "Time in the worker, lately", seconds, labels, False)


class Exporter:
    """Works from totals, now and then, so that a request pays nothing for it."""

    def __init__(self, pool: str, worker: str) -> None:
        self._tags = {"pool": pool, "worker": worker}
        self._instruments: dict[str, Any] = {}
        self._totals: dict[tuple[str, ...], float] = {}

    def export(self, report: dict[str, Any]) -> None:
        for sample in samples(report):
            tags, total = self._tags | sample.labels, sample.value
            if not sample.is_counter:
                self._instrument(metrics.Gauge, sample).set(total, tags)
                continue
            key = (sample.name, *sample.labels.values())
            earlier, self._totals[key] = self._totals.get(key, 0), total
            if growth := total - earlier if total >= earlier else total:  # lower after a reset
                self._instrument(metrics.Counter, sample).inc(growth, tags)

    def _instrument(self, kind: type, sample: Sample) -> Any:
        if sample.name not in self._instruments:
            keys = (*self._tags, *sample.labels)
            self._instruments[sample.name] = kind(f"raytok_{sample.name}", sample.description, keys)
        return self._instruments[sample.name]
