"""What happens when a worker fails under an async call, a table's chunk or a file job's task.

The work is sent again, to another worker if one answers, until `MAX_ATTEMPTS` have failed. An error
that the work itself raised is never retried. A ref that the caller holds cannot be moved, so Ray
resends that request to the same worker once it has restarted.
"""

from ray.exceptions import RayError, RayTaskError, TaskCancelledError

from raytok.errors import RaytokError
from raytok.pool.client.dispatcher import Dispatcher, NoWorker

MAX_ATTEMPTS = 4


class Retry:
    """The attempts at one piece of work."""

    def __init__(self, dispatcher: Dispatcher, name: str) -> None:
        self._dispatcher, self._name, self._failures = dispatcher, name, 0

    def after(self, worker: str, error: RayError) -> None:
        """Returns if the work should be sent again, and raises if not."""
        timed_out = isinstance(error, TaskCancelledError)  # by the client, after `lost_timeout_s`
        if isinstance(error, RayTaskError) and not timed_out:
            raise error.cause if isinstance(error.cause, RaytokError) else error from None
        self._failures += 1
        self._dispatcher.avoid(worker)
        if self._failures == MAX_ATTEMPTS:
            raise NoWorker(
                f"{MAX_ATTEMPTS} workers died while working on {self._name}: {error}"
            ) from None
        if timed_out and self._failures > 1 and not self._dispatcher.answering():
            raise NoWorker(f"no worker is left to take {self._name}") from None
