"""The policy at 64 nodes of 8 GPUs, simulated, and what the router's work costs at that size.

The simulation runs the real `Policy` and the router's real pace against workers that are queues
with nominal costs. It shows how requests spread. It says nothing of a GPU's speed.
"""

import argparse
import heapq
import os
import pickle
import random
import time
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from benchmarks import harness
from raytok.pool import intervals
from raytok.pool.client.ledger import Ledger
from raytok.pool.client.policy import HOP_S, HOP_S_PER_BYTE, Policy
from raytok.pool.control.homes import with_homes
from raytok.pool.protocol import NOMINAL_COSTS, Route

MEAN_REQUEST_BYTES = 16_000_000  # small ones at this load would be millions of events a second


@dataclass(frozen=True)
class Scenario:
    nodes: int = 64
    gpus: int = 8
    cpus: int = 8
    """Workers on each node."""
    clients: int = 512
    client_nodes: int = 64
    load: float = 0.8
    """The share of their time for which the GPUs would be busy."""
    table_s: float | None = None
    """How often tables are published. None: at the router's pace."""
    tables: int = 2
    surprise: float = 0.0
    """The standard deviation of the logarithm of a request's time over what was expected."""
    skew: int = 1
    """The clients on every second node send this many times as much."""

    def routes(self):
        kinds = ("gpu", "cuda", self.gpus), ("cpu", "cpu", self.cpus)
        return [
            Route(f"{kind}-{node}.{index}", kind, str(node), NOMINAL_COSTS[engine])
            for node in range(self.nodes)
            for kind, engine, count in kinds
            for index in range(count)
        ]


def raytok_client(routes, ledger, client, node):
    policy = Policy(routes, ledger, client, node)
    return lambda nbytes, own, age_s: policy.choose(nbytes, own, age_s=age_s)


def idlest_client(routes, ledger, client, node):
    """The obvious policy: the GPU that looks idlest, counting what this client has sent it."""
    ranked = sorted((r for r in routes if r.kind == "gpu"), key=lambda r: sum(r.backlog_s.values()))
    return lambda nbytes, own, age_s: next((r for r in ranked if not own.get(r.name)), ranked[0])


def random_client(routes, ledger, client, node):
    gpus = [route for route in routes if route.kind == "gpu"]
    return lambda nbytes, own, age_s: random.choice(gpus)


def simulate(scenario, make_client, seed=0):
    random.seed(seed)
    routes = scenario.routes()
    table_s = scenario.table_s or intervals.publish_interval_s(len(routes), scenario.clients)
    mean_s = NOMINAL_COSTS["cuda"].seconds(MEAN_REQUEST_BYTES)
    rate = scenario.load * scenario.nodes * scenario.gpus / mean_s
    nodes = [str(client % scenario.client_nodes) for client in range(scenario.clients)]
    senders = [n for n, node in enumerate(nodes) for _ in range(scenario.skew ** (int(node) % 2))]
    queues = defaultdict(deque)  # by worker: when each request ends, its client and its cost
    answers, own = [], [Counter() for _ in nodes]
    now, latencies, alone, worst_share = 0.0, [], [], 0.0
    ledgers = {node: Ledger(clock=lambda: now) for node in set(nodes)}

    for number in range(1, scenario.tables + 1):
        table = [replace(r, backlog_s=_backlog(queues[r.name], now)) for r in routes]
        table = with_homes(table, Counter(nodes))
        choosers = [make_client(table, ledgers[node], n, node) for n, node in enumerate(nodes)]
        sent = Counter()
        while (now := now + random.expovariate(rate)) < number * table_s:
            while answers and answers[0][0] <= now:
                _, client, worker, cost_s = heapq.heappop(answers)
                own[client][worker] = round(own[client][worker] - cost_s, 9)
            client = random.choice(senders)
            nbytes = int(random.expovariate(1 / MEAN_REQUEST_BYTES))
            route = choosers[client](nbytes, own[client], now % table_s)
            queue, cost_s = queues[route.name], route.costs.seconds(nbytes)
            hop_s = (route.node_id != nodes[client]) * (HOP_S + nbytes * HOP_S_PER_BYTE)
            taken_s = cost_s * random.lognormvariate(-(scenario.surprise**2) / 2, scenario.surprise)
            queue.append((max(queue[-1][0] if queue else 0, now) + taken_s, client, cost_s))
            ledgers[nodes[client]].add(route.name, cost_s)
            alone.append(taken_s + hop_s)
            heapq.heappush(answers, (queue[-1][0] + hop_s, client, route.name, cost_s))
            own[client][route.name] += cost_s
            latencies.append(queue[-1][0] + hop_s - now)
            sent[route.name] += 1
        even_share = sent.total() / (scenario.nodes * scenario.gpus)
        worst_share = max(worst_share, max(sent.values()) / even_share)

    p50, p99 = (1e3 * np.quantile(latencies, [0.5, 0.99])).tolist()
    return {
        "table s": table_s,
        "busiest over even share": worst_share,
        "p50 ms": p50,
        "p99 ms": p99,
        "p99 ms without the queues": 1e3 * float(np.quantile(alone, 0.99)),
    }


def _backlog(queue, now):
    while queue and queue[0][0] <= now:
        queue.popleft()
    backlog = Counter()
    for _, client, cost_s in queue:
        backlog[client] += cost_s
    return dict(backlog)


def table_costs(scenario):
    """With two clients waiting at each worker, and node ids of their real length."""
    routes = [
        replace(
            route,
            node_id=route.node_id.rjust(56, "0"),
            costs=route.costs._replace(call_s=random.random()),
            backlog_s={random.getrandbits(62): random.random() for _ in range(2)},
        )
        for route in scenario.routes()
    ]
    routes = with_homes(routes, clients := {route.node_id: 8 for route in routes})
    table, ledger = pickle.dumps(routes), Ledger()
    policy = Policy(routes, ledger, 0, routes[0].node_id)
    actions = {
        "router makes it": lambda _: pickle.dumps(with_homes(routes, clients)),
        "client adopts it": lambda _: Policy(pickle.loads(table), ledger, 0, routes[0].node_id),
        "client picks a worker": lambda _: policy.choose(10**6, {}),
    }
    times = harness.median_seconds(actions, range(99))
    return {"bytes": len(table), "ms": {name: 1e3 * s for name, s in times.items()}}


def router_costs(scenario, table_bytes):
    """The CPU time of a real async actor for each question to a worker and each table sent."""
    import ray

    from raytok.pool.control import cluster

    @ray.remote(num_cpus=0, max_concurrency=1000)
    class Peer:
        async def reply(self, nbytes):
            return os.urandom(8) * (nbytes // 8)

        async def cpu_s(self):
            return time.process_time()

        async def ask(self, other, count):
            for _ in range(count):
                await other.reply.remote(300)

    def cost_s(action, count):
        action(count // 10)
        before = ray.get(router.cpu_s.remote())
        action(count)
        return (ray.get(router.cpu_s.remote()) - before) / count

    with cluster.connection(None):
        router, worker = Peer.remote(), Peer.remote()
        poll_s = cost_s(lambda n: ray.get(router.ask.remote(worker, n)), 2000)
        send_s = cost_s(
            lambda n: [len(ray.get(router.reply.remote(table_bytes))) for _ in range(n)], 1000
        )
    workers = len(scenario.routes())

    def totals(poll_interval_s, table_s):
        tables_per_s = scenario.clients / table_s
        cores = workers / poll_interval_s * poll_s + tables_per_s * send_s
        return {"table s": table_s, "cores": cores, "MB/s out": tables_per_s * table_bytes / 1e6}

    return {
        "CPU ms": {"asking a worker": 1e3 * poll_s, "sending a table": 1e3 * send_s},
        "at the pace of a small pool": totals(intervals.POLL_S, intervals.POLL_S),
        "at its own pace": totals(
            intervals.poll_interval_s(workers),
            intervals.publish_interval_s(workers, scenario.clients),
        ),
    }


def against_random(scenario):
    ours, chance = (simulate(scenario, client) for client in (raytok_client, random_client))
    ratio = ours["p99 ms"] / chance["p99 ms"]
    is_plain = (scenario.surprise, scenario.skew) == (0, 1)
    return {
        "raytok": ours,
        "random": chance,
        "p99 over random's": harness.target(ratio, at_most=0.5) if is_plain else ratio,
    }


def costs():
    table = table_costs(Scenario())
    return {"a table": table, "the router": router_costs(Scenario(), table["bytes"])}


PARTS = {
    "64-nodes": lambda: against_random(Scenario()),
    "4-nodes": lambda: against_random(Scenario(client_nodes=4)),
    "1-node": lambda: against_random(Scenario(client_nodes=1)),
    "4-nodes-wrong-costs": lambda: against_random(Scenario(client_nodes=4, surprise=0.5)),
    "4-nodes-uneven": lambda: against_random(Scenario(client_nodes=4, skew=3)),
    "idlest": lambda: simulate(Scenario(), idlest_client),
    "costs": costs,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="of its parts")
    parser.add_argument("--json", type=Path, help="also write the results here")
    arguments = parser.parse_args()
    harness.report({name: PARTS[name]() for name in arguments.only}, arguments.json)


if __name__ == "__main__":
    main()
