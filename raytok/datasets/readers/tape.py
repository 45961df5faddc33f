"""Holds a slice's text, from when it is cut from a stream until it is encoded."""

from collections import deque
from tempfile import TemporaryFile
from typing import IO

from raytok.settings import MIB

MAX_HELD_BYTES = 48 * MIB
"""The rest waits in a temporary file."""


class Tape:
    """It is written whole, and then read once. It keeps blocks as they are, and copies none."""

    def __init__(self, position: int, newline: bytes) -> None:
        self.position, self.newline = position, newline
        self._blocks, self._written = deque[bytes](), 0
        self._rest: IO[bytes] | None = None
        self._is_rewound = False

    def write(self, block: bytes) -> None:
        self._written += len(block)
        if self._written <= MAX_HELD_BYTES:
            self._blocks.append(block)
        else:
            self._rest = self._rest or TemporaryFile(prefix="raytok-")  # noqa: SIM115
            self._rest.write(block)

    def read(self, size: int) -> bytes:
        """Returns about `size` bytes, or all that are left."""
        blocks = []
        while size > 0 and self._blocks:
            blocks.append(self._blocks.popleft())
            size -= len(blocks[-1])
        if size > 0 and self._rest:
            if not self._is_rewound:
                self._rest.seek(0)
                self._is_rewound = True
            blocks.append(self._rest.read(size))
        return b"".join(blocks)
