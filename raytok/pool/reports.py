"""What a pool tells its user: the workers' metrics added up, and a trace of requests."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from raytok.engines.engine import KINDS
from raytok.pool.dispatcher import Call
from raytok.pool.meter import quantiles


def add_up(workers: Sequence[dict[str, Any]], local: dict[str, Any] | None) -> dict[str, Any]:
    """`local` is the client's own engine, which counts in the totals too."""
    sources = [*workers, *([local] if local else [])]

    def total(counts: list[dict[str, int]], keys: Sequence[str] = ()) -> dict[str, int]:
        result = Counter(dict.fromkeys(keys, 0))
        for each in counts:
            result.update(each)
        return dict(result)

    latencies = [worker.pop("latencies_s") for worker in workers]
    return {
        "requests": sum(worker["requests"] for worker in workers),
        **{name: total([s[name] for s in sources], KINDS) for name in ("calls", "bytes", "tokens")},
        "fallbacks": total([source["fallbacks"] for source in sources]),
        "cache": {name: total([s["cache"][name] for s in sources]) for name in ("prompt", "chat")},
        "queue_depth": sum(worker["queue_depth"] for worker in workers),
        "latency_s": quantiles([seconds for each in latencies for seconds in each]),
        "workers": [
            w | {"latency_s": quantiles(own)} for w, own in zip(workers, latencies, strict=True)
        ],
    }


def write_trace(path: Path, calls: Sequence[tuple[Call, float]]) -> None:
    """In Chrome's format. Calls to one worker overlap, so each is an asynchronous span."""
    events = [
        {
            "name": call.worker,
            "cat": "request",
            "ph": phase,
            "id": hex(call.ticket.id),
            "ts": round(seconds * 1e6),
            "pid": 0,
            "tid": 0,
            "args": {"bytes": call.ticket.nbytes},
        }
        for call, ended_at in calls
        for phase, seconds in (("b", call.sent_at), ("e", ended_at))
    ]
    path.write_text(json.dumps({"traceEvents": events}))
