"""Records a client's calls for `chrome://tracing` and Perfetto."""

import json
import time
from pathlib import Path
from typing import Any

from raytok.pool.client.dispatcher import Call

_LAST_RESULT_S = 5.0  # a span ends once its result has been fetched


class Trace:
    """Calls to one worker overlap, so each is an asynchronous span in Chrome's format."""

    def __init__(self) -> None:
        self._events: list[dict[str, Any]] = []
        self._open: set[int] = set()

    def add(self, call: Call) -> None:
        span = {"name": call.worker, "cat": "request", "id": hex(call.number), "pid": 0}
        span |= {"tid": 0, "args": {"bytes": call.nbytes}}
        self._open.add(number := call.number)
        self._events.append(span | {"ph": "b", "ts": round(call.sent_at * 1e6)})

        def end(_: object) -> None:
            self._events.append(span | {"ph": "e", "ts": round(time.monotonic() * 1e6)})
            self._open.discard(number)

        call.ref.future().add_done_callback(end)

    def write(self, path: Path) -> None:
        deadline = time.monotonic() + _LAST_RESULT_S
        while self._open and time.monotonic() < deadline:
            time.sleep(0.01)
        path.write_text(json.dumps({"traceEvents": self._events}))
