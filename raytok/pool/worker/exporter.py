"""Hands a worker's metrics to Ray's agent, which serves them to Prometheus."""

from typing import Any

from ray.util import metrics

from raytok.pool.metrics import Sample, samples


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
