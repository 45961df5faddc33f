"""Picks a worker from plain numbers: the one that will finish this request soonest."""

import random
from collections.abc import Callable, Collection, Mapping, Sequence

from raytok.pool.protocol import Route

CHOICES = 4
"""How many workers of a kind are compared. If every client compared them all, from one stale
table, all would pick the same one."""

HOP_S = 200e-6
HOP_S_PER_BYTE = 1e-9
"""What it costs to reach another node."""

SMALL_BYTES = 16 * 1024
CARD_RESERVE_S = 5e-3
"""A small request goes to a GPU only to save this much. It gains nothing from the card, which is
usually shared with a model."""
AFFINITY_S = 1e-3
"""A conversation leaves the worker that has its prefix only to save this much."""


class Policy:
    """One client's view of one route table."""

    def __init__(
        self, routes: Sequence[Route], client: int = 0, node_id: str = "", only: str = "auto"
    ) -> None:
        self.routes = {route.name: route for route in routes}
        self._client = client
        self._near = {r.name for r in routes if r.node_id == node_id and not r.crowded}
        # The table is stale about this client's own requests, which it counts itself.
        self._others_s = {
            route.name: sum(s for sender, s in route.backlog_s.items() if sender != client)
            for route in routes
        }
        self._fallback = _prefer(routes, lambda route: not route.draining)
        usable = _prefer(self._fallback, lambda route: route.answering)
        self.usable = _prefer(usable, lambda route: only in ("auto", route.kind))
        self._usable_names = {route.name for route in self.usable}
        by_kind = [[route for route in self.usable if route.kind == k] for k in ("cpu", "gpu")]
        nearby = [
            [r for r in group if r.name in self._near] for group in by_kind if len(group) > CHOICES
        ]
        self._groups = [group for group in by_kind + nearby if group]

    def choose(
        self,
        nbytes: int,
        own_backlog_s: Mapping[str, float],
        cached: tuple[str, int] | None = None,
        avoid: Collection[str] = (),
        age_s: float = 0.0,
    ) -> Route:
        """`cached` names a worker that holds so many of the first bytes in its prefix cache.
        `age_s` is how long the client has had this table."""
        holder, cached_bytes = cached or ("", 0)
        candidates = [self.routes[holder]] if holder in self._usable_names else []
        for group in self._groups:
            candidates += (
                group if len(group) == 1 else random.sample(group, min(len(group), CHOICES))
            )
        if avoid:
            allowed = [route for route in candidates if route.name not in avoid]
            others = _prefer(self._fallback, lambda r: r.answering and r.name not in avoid)
            candidates = allowed or list(others)

        def finish_s(route: Route) -> float:
            # What the table shows gets done as it ages. Believed for longer, it would send every
            # client to the workers that were idle at one instant.
            seconds = max(self._others_s[route.name] - age_s, 0)
            seconds += route.costs.seconds(nbytes)
            if own_s := own_backlog_s.get(route.name):  # the worker knows if that is running late
                seconds += max(own_s, route.backlog_s.get(self._client, 0))
            if route.name == holder:
                seconds -= cached_bytes * route.costs.byte_s + AFFINITY_S
            if route.kind == "gpu" and nbytes < SMALL_BYTES:
                seconds += CARD_RESERVE_S
            if route.name not in self._near:
                seconds += HOP_S + nbytes * HOP_S_PER_BYTE
            return seconds

        return min(candidates, key=finish_s)


def _prefer(routes: Sequence[Route], wanted: Callable[[Route], bool]) -> Sequence[Route]:
    """Those that are wanted, or all if none is: a request can wait for a worker to come back."""
    return [route for route in routes if wanted(route)] or routes
