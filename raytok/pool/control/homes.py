"""Divides the workers among the nodes that have clients, from plain numbers.

The clients on a node know at once what they have sent, and hear of all other work seconds later.
So a worker that takes nearly all its requests from one node, its home, has a load that is known.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from raytok.pool.protocol import Route

MIN_CROWD = 16
"""More clients than this on a node, and more than it has workers, would swamp those workers."""


def with_homes(routes: Sequence[Route], clients: Mapping[str, int]) -> list[Route]:
    """`clients` counts them by node. Each node gets its share of each kind, its own ones first."""
    homes, nodes = {}, [node for node in sorted(clients) for _ in range(clients[node])]
    for kind in ("cpu", "gpu") if nodes else ():
        group = [route for route in routes if route.kind == kind]
        shares = Counter(nodes[index * len(nodes) // len(group)] for index in range(len(group)))
        for route in group:
            if shares[route.node_id]:
                shares[route.node_id] -= 1
                homes[route.name] = route.node_id
        others = [route.name for route in group if route.name not in homes]
        homes |= zip(others, shares.elements(), strict=True)
    workers = Counter(route.node_id for route in routes)
    crowded = {node for node, count in clients.items() if count > max(workers[node], MIN_CROWD)}
    return [replace(r, home=homes.get(r.name, ""), crowded=r.node_id in crowded) for r in routes]
