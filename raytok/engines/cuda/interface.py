"""The narrow interface that both the CuPy device and the emulator provide."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import DTypeLike, NDArray

DLPACK_CUDA = 2


@dataclass(frozen=True)
class Buffer:
    """Memory that kernels can address. The host cannot read it, only copy to and from it."""

    address: int
    count: int
    dtype: np.dtype[Any]
    owner: object = field(repr=False)
    """The memory lasts as long as this does."""

    @property
    def nbytes(self) -> int:
        return self.count * self.dtype.itemsize

    def part(self, start: int, count: int, dtype: DTypeLike | None = None) -> Buffer:
        """`count` items of `dtype`, from item `start` of this buffer."""
        address = self.address + start * self.dtype.itemsize
        part = replace(self, address=address, count=count, dtype=np.dtype(dtype or self.dtype))
        if start < 0 or address + part.nbytes > self.address + self.nbytes:
            raise IndexError(f"{part} is outside {self}")
        return part


class DeviceRows(NamedTuple):
    """Row `i` is `ids[offsets[i]:offsets[i + 1]]`. Both arrays are on the GPU, and speak DLPack."""

    ids: Any
    offsets: Any


Argument = Buffer | np.uint32 | None


class Stream(Protocol):
    """A queue of work. Nothing need have happened until `wait` returns."""

    def allocate(self, count: int, dtype: DTypeLike) -> Buffer:
        """Quickly, from a pool, for this stream's work and then for `Device.hand_over`."""

    def upload(self, target: Buffer, source: NDArray[Any]) -> None: ...
    def download(self, target: NDArray[Any], source: Buffer) -> None: ...
    def copy(self, target: Buffer, source: Buffer) -> None: ...
    def zero(self, target: Buffer) -> None: ...
    def launch(self, kernel: str, blocks: int, threads: int, *arguments: Argument) -> None: ...
    def capture(self, record: Callable[[], object]) -> object:
        """A graph of what `record` queues on this stream."""

    def replay(self, graph: Any) -> None: ...
    def wait(self) -> None: ...


class Device(Protocol):
    name: str
    emulated: bool
    multiprocessors: int

    def open(self) -> None:
        """Make the context and load the kernels. Until then, none of the card's memory is taken."""

    def allocate(self, count: int, dtype: DTypeLike) -> Buffer: ...
    def allocate_pinned(self, nbytes: int) -> tuple[NDArray[np.uint8], Buffer]:
        """Host memory, as the host sees it and as kernels do. It lasts as long as the second."""

    def stream(self) -> Stream: ...
    def hand_over(self, parts: Sequence[Buffer], dtype: DTypeLike) -> Any:
        """Buffers that are complete, joined as an array that speaks DLPack. The array is ready in
        the order of the caller's own stream, which the host does not wait for."""

    def borrow(self, array: Any) -> Buffer | None:
        """A caller's array, flat and complete. None unless it is int32 or int64, on this card."""
