"""Puts workers on nodes that join the cluster after the pool has started.

It runs where a new worker gets the right owner: in an unnamed pool's creator, and in a named
pool's router. What it must remember is in the pool's notes, since a router may restart.
"""

import logging
import threading
from collections import Counter
from collections.abc import Callable

from raytok.pool.client.policy import kind_of
from raytok.pool.control import cluster
from raytok.pool.control.group import Crew

logger = logging.getLogger("raytok")

LOOK_S = 2.0

SIZES = "sizes"
"""The note that says how many workers of each kind are wanted. None: as many as fit."""
KNOWN_NODES = "known nodes"


class Growth:
    def __init__(
        self, crew: Crew, on_change: Callable[[], object], connected: Callable[[], bool]
    ) -> None:
        self._crew, self._on_change, self._connected = crew, on_change, connected
        self._noticed: set[str] = set()
        self._stopped, self._hiring = threading.Event(), threading.Lock()
        threading.Thread(target=self._keep_looking, name="raytok-growth", daemon=True).start()

    def stop(self) -> None:
        """No worker is started after this returns."""
        with self._hiring:
            self._stopped.set()

    def _keep_looking(self) -> None:
        while not self._stopped.wait(LOOK_S) and self._connected():
            try:
                with self._hiring:
                    names = [] if self._stopped.is_set() else self._staff_new_nodes()
                if names:
                    self._crew.await_ready(names, gpus_required=False)
                    self._on_change()
            except Exception as error:  # the pool serves on, with the workers that it has
                if not self._stopped.is_set():
                    logger.warning(f"a new node gets no workers: {error}")

    def _staff_new_nodes(self) -> list[str]:
        crew, shipment = self._crew, self._crew.shipment
        sizes, known = shipment.read_note(SIZES), shipment.read_note(KNOWN_NODES)
        if sizes is None:  # still starting
            return []
        # A node waits for the second look, so that whatever it was added for gets there first.
        new = [node for node in cluster.nodes() if node.node_id not in known]
        ready = [node for node in new if node.node_id in self._noticed]
        self._noticed = {node.node_id for node in new}
        if not ready:
            return []
        shipment.write_note(KNOWN_NODES, known | {node.node_id for node in ready})

        counts, seats = Counter(map(kind_of, crew.names())), []
        for seat in crew.seats_on(ready, None, None, crew.occupied()):
            if sizes[seat.kind] is None or counts[seat.kind] < sizes[seat.kind]:
                counts[seat.kind] += 1
                seats.append(seat)
        return crew.hire(seats)
