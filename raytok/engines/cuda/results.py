"""Host memory for the ids of a large call. The last result that was dropped is used again.

New pages cost the host as much as copying the ids does, because the system must zero them.
"""

import contextlib
import mmap
import weakref
from collections import deque

import numpy as np

from raytok.engines.cuda.layout import round_up
from raytok.settings import MIB
from raytok.tokens import Ids

MAX_SPARE_BYTES = 512 * MIB
_HUGE_PAGE_BYTES = 2 * MIB
_spare: deque[mmap.mmap] = deque(maxlen=1)


class ResultMemory:
    """Room for some ids. Pages that are never written cost nothing."""

    def __init__(self, count: int) -> None:
        try:
            self._pages = _spare.pop()
        except IndexError:
            self._pages = _map(count)
        if len(self._pages) < 4 * count:
            self._pages = _map(count)
        self.ids = np.frombuffer(self._pages, np.int32)

    def keep(self, count: int) -> Ids:
        """The first ids. Pages past them, which an earlier result may have used, are let go."""
        if (used := round_up(4 * count, _HUGE_PAGE_BYTES)) < len(self._pages):
            self._pages.madvise(mmap.MADV_DONTNEED, used)
        if used <= MAX_SPARE_BYTES:  # every view of the ids keeps `self.ids` alive
            weakref.finalize(self.ids, _spare.append, self._pages).atexit = False
        return self.ids[:count]


def _map(count: int) -> mmap.mmap:
    pages = mmap.mmap(-1, round_up(4 * count + 1, _HUGE_PAGE_BYTES), mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError, AttributeError):  # it is only advice, and only Linux's
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages
