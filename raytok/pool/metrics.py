"""Workers' metrics: added up for `Pool.metrics`, or as Prometheus series."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from raytok.engines.base import KINDS

QUANTILES = {"p50": 0.5, "p90": 0.9, "p99": 0.99}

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


def add_up(workers: Sequence[dict[str, Any]], local: dict[str, Any] | None) -> dict[str, Any]:
    """`local` is the client's own engine, which counts in the totals too."""
    sources = [*workers, *([local] if local else [])]

    def total(counts: list[dict[str, int]], keys: Sequence[str] = ()) -> dict[str, int]:
        result = Counter(dict.fromkeys(keys, 0))
        for each in counts:
            result.update(each)
        return dict(result)

    latencies = [seconds for worker in workers for seconds in worker.pop("latencies_s")]
    return {
        "requests": sum(worker["requests"] for worker in workers),
        **{name: total([s[name] for s in sources], KINDS) for name in ("calls", "bytes", "tokens")},
        "fallbacks": total([source["fallbacks"] for source in sources]),
        "cache": {name: total([s["cache"][name] for s in sources]) for name in ("prompt", "chat")},
        "queue_depth": sum(worker["queue_depth"] for worker in workers),
        "latency_s": quantiles(latencies),
        "workers": list(workers),
    }


def quantiles(latencies_s: list[float]) -> dict[str, float]:
    values = np.quantile(latencies_s or [0.0], list(QUANTILES.values()))
    return dict(zip(QUANTILES, values.tolist(), strict=True))
