"""What a pool tells its user: the workers' metrics added up, and a trace of requests."""

import json
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from raytok.engines.base import KINDS
from raytok.pool.client.dispatcher import Call
from raytok.pool.worker.meter import quantiles

_LAST_RESULT_S = 5.0  # a span ends once its result has been fetched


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


class Trace:
    """Calls to one worker overlap, so each is an asynchronous span in Chrome's format."""

    def __init__(self) -> None:
        self._events: list[dict[str, Any]] = []
        self._open: set[int] = set()

    def add(self, call: Call) -> None:
        span = {"name": call.worker, "cat": "request", "id": hex(call.ticket.id), "pid": 0}
        span |= {"tid": 0, "args": {"bytes": call.ticket.nbytes}}
        self._open.add(ticket := call.ticket.id)
        self._events.append(span | {"ph": "b", "ts": round(call.sent_at * 1e6)})

        def end(_: object) -> None:
            self._events.append(span | {"ph": "e", "ts": round(time.monotonic() * 1e6)})
            self._open.discard(ticket)

        call.ref.future().add_done_callback(end)

    def write(self, path: Path) -> None:
        deadline = time.monotonic() + _LAST_RESULT_S
        while self._open and time.monotonic() < deadline:
            time.sleep(0.01)
        path.write_text(json.dumps({"traceEvents": self._events}))
