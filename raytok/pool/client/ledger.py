"""What the clients on one machine have sent to each worker, in memory that they share.

For each worker it holds one number: when the work sent from here should be done. That runs out by
itself, so a client that dies leaves nothing behind. There is no lock, and two names may share a
slot. Either only makes one choice a little worse.
"""

import mmap
import os
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Self
from zlib import crc32

SLOTS = 1 << 16
HORIZON_S = 1.0
"""It counts no more work than this. A longer queue shows in the route table."""


class Ledger:
    def __init__(
        self, memory: mmap.mmap | None = None, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._ends = memoryview(memory or mmap.mmap(-1, 8 * SLOTS)).cast("d")
        self._clock = clock

    @classmethod
    def of_this_machine(cls) -> Self:
        """One for all of a user's pools, since workers' names are unique. Failing that, its own."""
        folder = "/dev/shm" if os.path.isdir("/dev/shm") else tempfile.gettempdir()
        path, flags = (
            f"{folder}/raytok-ledger-{os.getuid()}",
            os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW,
        )
        with suppress(OSError), open(os.open(path, flags, 0o600), "r+b", 0) as file:
            if (status := os.fstat(file.fileno())).st_uid == os.getuid():
                if status.st_size < 8 * SLOTS:
                    file.write(bytes(8 * SLOTS))  # a hole would crash us once the disk is full
                with suppress(ValueError):  # it was full already
                    return cls(mmap.mmap(file.fileno(), 8 * SLOTS))
        return cls()

    def wait_s(self, worker: str) -> float:
        left_s = self._ends[crc32(worker.encode()) % SLOTS] - self._clock()
        return left_s if 0 < left_s < 2 * HORIZON_S else 0.0  # else from before a boot

    def add(self, worker: str, seconds: float) -> float:
        """Returns when the worker should be done."""
        end = self._clock() + min(self.wait_s(worker) + seconds, HORIZON_S)
        self._ends[crc32(worker.encode()) % SLOTS] = end
        return end

    def take_back(self, worker: str, seconds: float, end: float) -> None:
        """Work that was added, and was to be done at `end`, is done."""
        if (early_s := end - self._clock()) > 0:
            self.add(worker, -min(early_s, seconds))
