"""Picks a worker from plain numbers: the one that will finish this request soonest."""

import random
import statistics
from collections.abc import Callable, Collection, Mapping, Sequence

from raytok.pool.client.ledger import Ledger
from raytok.pool.protocol import Route

CHOICES = 4
"""How many workers of a kind are compared. If every client compared them all, from one stale
table, all would pick the same one."""
HOME_CHOICES = 16
"""How many are compared of those that this node is home to. Their load is not stale."""

HOP_S = 200e-6
HOP_S_PER_BYTE = 1e-9
"""What it costs to reach another node."""
CROWDED_HOP_SHARE = 1 / 8
"""How much of that counts on a crowded node. Its few workers then keep short queues, and get the
requests that would cost most to send away."""

SMALL_BYTES = 16 * 1024
CARD_RESERVE_S = 5e-3
"""A small request goes to a GPU only to save this much. It gains nothing from the card, which is
usually shared with a model."""
AFFINITY_S = 1e-3
"""A conversation leaves the worker that has its prefix only to save this much."""


class Policy:
    """One client's view of one route table."""

    def __init__(
        self,
        routes: Sequence[Route],
        ledger: Ledger,
        client: int = 0,
        node_id: str = "",
        only: str = "auto",
    ) -> None:
        self.routes = {route.name: route for route in routes}
        self._ledger, self._client, self._node_id = ledger, client, node_id
        is_crowded = any(route.crowded for route in routes if route.node_id == node_id)
        self._hop_share = CROWDED_HOP_SHARE if is_crowded else 1
        # The table is stale about this client's own requests, which it counts itself.
        self._others_s = {
            route.name: sum(route.backlog_s.values()) - route.backlog_s.get(client, 0)
            for route in routes
        }
        self._fallback = _prefer(routes, lambda route: not route.draining)
        usable = _prefer(self._fallback, lambda route: route.answering)
        self.usable = _prefer(usable, lambda route: only in ("auto", route.kind))
        self._usable_names = {route.name for route in self.usable}
        self._groups: list[tuple[list[Route], int]] = []
        self._unseen_s: dict[str, float] = {}
        """For a worker that another node is home to, the work that such a one usually has."""
        for kind in "cpu", "gpu":
            group = [route for route in self.usable if route.kind == kind]
            ours = [route for route in group if route.home == node_id]
            theirs = [route for route in group if route.home != node_id]
            near = [r for r in group if r.node_id == node_id and len(group) > CHOICES]
            for each, choices in (ours, HOME_CHOICES), (theirs, CHOICES), (near, CHOICES):
                # Shuffled, so that clients break ties differently.
                self._groups += [(random.sample(each, len(each)), choices)] * bool(each)
            usual_s = statistics.median_low([self._others_s[r.name] for r in theirs] or [0])
            self._unseen_s |= {route.name: usual_s for route in theirs if route.home}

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
        for group, choices in self._groups:
            candidates += group if len(group) <= choices else random.choices(group, k=choices)
        if avoid:
            allowed = [route for route in candidates if route.name not in avoid]
            others = _prefer(self._fallback, lambda r: r.answering and r.name not in avoid)
            candidates = allowed or list(others)

        def finish_s(route: Route) -> float:
            seconds = self._wait_s(route, own_backlog_s, age_s) + route.costs.seconds(nbytes)
            if route.name == holder:
                seconds -= cached_bytes * route.costs.byte_s + AFFINITY_S
            if route.kind == "gpu" and nbytes < SMALL_BYTES:
                seconds += CARD_RESERVE_S
            if route.node_id != self._node_id:
                seconds += (HOP_S + nbytes * HOP_S_PER_BYTE) * self._hop_share
            return seconds

        return min(candidates, key=finish_s)

    def idle_beside(
        self, chosen: Route, own_backlog_s: Mapping[str, float], age_s: float = 0.0
    ) -> list[str]:
        """The other CPU workers on an idle CPU worker's node, whose cores it may use."""
        if chosen.kind != "cpu" or self._wait_s(chosen, own_backlog_s, age_s):
            return []
        return [
            route.name
            for route in self.usable
            if route.node_id == chosen.node_id and route.kind == "cpu" and route.name != chosen.name
            if not self._wait_s(route, own_backlog_s, age_s)
        ]

    def _wait_s(self, route: Route, own_backlog_s: Mapping[str, float], age_s: float) -> float:
        # What the table shows gets done as it ages. Believed for longer, it would send every
        # client to the workers that were idle at one instant.
        told_s = max(self._others_s.get(route.name, 0) - age_s, 0)
        if own_s := own_backlog_s.get(route.name):  # the worker knows if that is running late
            told_s += max(own_s, route.backlog_s.get(self._client, 0))
        # The two count much of the same work, so they are not added.
        return max(told_s, self._ledger.wait_s(route.name) + self._unseen_s.get(route.name, 0))


def _prefer(routes: Sequence[Route], wanted: Callable[[Route], bool]) -> Sequence[Route]:
    """Those that are wanted, or all if none is: a request can wait for a worker to come back."""
    return [route for route in routes if wanted(route)] or routes
