"""Puts workers on nodes that join the cluster after the pool has started.

It runs where a new worker gets the right owner: in an unnamed pool's creator, and in a named
pool's router. What it must remember is in the pool's store, since a router may restart.
"""

import logging
import threading
from collections import Counter
from collections.abc import Callable

from raytok.pool.control import cluster
from raytok.pool.control.group import WorkerGroup
from raytok.pool.protocol import kind_of

logger = logging.getLogger("raytok")

LOOK_S = 2.0

SIZES = "sizes"
"""The key of the value that says how many workers of each kind are wanted. None: as many as fit."""
KNOWN_NODES = "known nodes"


class Growth:
    def __init__(
        self, workers: WorkerGroup, on_change: Callable[[], object], connected: Callable[[], bool]
    ) -> None:
        self._workers, self._on_change, self._connected = workers, on_change, connected
        self._noticed: set[str] = set()
        self._stopped, self._starting = threading.Event(), threading.Lock()
        threading.Thread(target=self._keep_looking, name="raytok-growth", daemon=True).start()

    def stop(self) -> None:
        """No worker is started after this returns."""
        with self._starting:
            self._stopped.set()

    def _keep_looking(self) -> None:
        while not self._stopped.wait(LOOK_S) and self._connected():
            try:
                with self._starting:
                    names = [] if self._stopped.is_set() else self._start_on_new_nodes()
                if names:
                    self._workers.await_ready(names, gpus_required=False)
                    self._on_change()
            except Exception as error:  # the pool serves on, with the workers that it has
                if not self._stopped.is_set():
                    logger.warning(f"a new node gets no workers: {error}")

    def _start_on_new_nodes(self) -> list[str]:
        workers, store = self._workers, self._workers.store
        sizes, known = store.read(SIZES), store.read(KNOWN_NODES)
        if sizes is None:  # still starting
            return []
        # A node waits for the second look, so that whatever it was added for gets there first.
        new = [node for node in cluster.nodes() if node.node_id not in known]
        ready = [node for node in new if node.node_id in self._noticed]
        self._noticed = {node.node_id for node in new}
        if not ready:
            return []
        store.write(KNOWN_NODES, known | {node.node_id for node in ready})

        counts, placements = Counter(map(kind_of, workers.names())), []
        for placement in workers.placements_on(ready, None, None, workers.occupied()):
            if sizes[placement.kind] is None or counts[placement.kind] < sizes[placement.kind]:
                counts[placement.kind] += 1
                placements.append(placement)
        return workers.start_workers(placements)
