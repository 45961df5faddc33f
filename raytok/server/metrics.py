"""`/metrics`: the tokenizer's series, by worker, and the server's own answers."""

from collections.abc import Iterable

from prometheus_client import CollectorRegistry, Counter, generate_latest
from prometheus_client.core import Metric
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from raytok.frontend.service import Service
from raytok.pool.metrics import samples


class Metrics:
    def __init__(self, service: Service) -> None:
        self._service, self._registry = service, CollectorRegistry()
        self._responses = Counter(
            "raytok_http_responses", "HTTP responses", ("route", "code"), registry=self._registry
        )
        self._registry.register(self)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterable[Metric]:
        families: dict[str, Metric] = {}
        for worker, report in self._service.reports().items():
            for sample in samples(report):
                name, labels = f"raytok_{sample.name}", {"worker": worker} | sample.labels
                kind, suffix = ("counter", "_total") if sample.is_counter else ("gauge", "")
                family = families.setdefault(name, Metric(name, sample.description, kind))
                family.add_sample(name + suffix, labels, sample.value)
        return families.values()

    def counting(self, app: ASGIApp) -> ASGIApp:
        """Middleware. Unknown paths share one label, so a client cannot make new series."""

        async def counted(scope: Scope, receive: Receive, send: Send) -> None:
            async def note(message: Message) -> None:
                if message["type"] == "http.response.start":
                    route = "other" if message["status"] in (307, 404) else scope["path"]
                    self._responses.labels(route, message["status"]).inc()
                await send(message)

            await app(scope, receive, note)

        return counted
