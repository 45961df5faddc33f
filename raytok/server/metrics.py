"""`/metrics`: the tokenizer's series, by worker, and the server's own answers."""

from collections.abc import Iterable, Sequence
from typing import Any

from prometheus_client import CollectorRegistry, Counter, generate_latest
from prometheus_client.core import Metric
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from raytok.pool.metrics import samples
from raytok.server.service import Service


class Metrics:
    def __init__(self, services: Sequence[Service]) -> None:
        self._services, self._registry = services, CollectorRegistry()
        self._responses = Counter(
            "raytok_http_responses", "HTTP responses", ("route", "code"), registry=self._registry
        )
        self._registry.register(self)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterable[Metric]:
        families: dict[str, Metric] = {}
        for source, report in self._reports():
            for sample in samples(report):
                name, labels = f"raytok_{sample.name}", source | sample.labels
                kind, suffix = ("counter", "_total") if sample.is_counter else ("gauge", "")
                family = families.setdefault(name, Metric(name, sample.description, kind))
                family.add_sample(name + suffix, labels, sample.value)
        return families.values()

    def _reports(self) -> Iterable[tuple[dict[str, str], dict[str, Any]]]:
        for service in self._services:
            model = {"model": service.spec.name} if len(self._services) > 1 else {}
            for worker, report in service.reports().items():
                yield model | {"worker": worker}, report

    def counting(self, app: ASGIApp, paths: set[str]) -> ASGIApp:
        """Middleware. Unknown paths share one label, so a client cannot make new series."""

        async def counted(scope: Scope, receive: Receive, send: Send) -> None:
            route = scope["path"] if scope.get("path") in paths else "other"

            async def note(message: Message) -> None:
                if message["type"] == "http.response.start":
                    self._responses.labels(route, message["status"]).inc()
                await send(message)

            try:
                await app(scope, receive, note)
            except Exception:  # its reply is made further out
                self._responses.labels(route, 500).inc()
                raise

        return counted
