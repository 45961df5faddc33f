"""The emulated device. It is strict, so that code which passes here has a chance on a card.

New memory is poisoned. Queued work happens only at `wait`, and reads its sources then. A graph
keeps the addresses that it captured, and fails if their memory has been freed. A failed kernel
fails everything after it, as a lost context does.
"""

import ctypes
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from raytok.engines.cuda import layout
from raytok.engines.cuda.emulator.library import load_library
from raytok.engines.cuda.interface import Argument, Buffer
from raytok.errors import EngineError
from raytok.settings import Settings

POISON = 0xCD
MAX_BLOCKS = 2**31 - 1
MAX_THREADS = 1024

Operation = Callable[[], object]

_libc = ctypes.CDLL(None)
_malloc = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(("malloc", _libc))
_free = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(("free", _libc))


class _Memory:
    """One allocation, with no way in for the host. It is its own block for a sanitizer."""

    def __init__(self, nbytes: int) -> None:
        self.address, self.nbytes = _malloc(max(nbytes, 1)), nbytes
        if not self.address:
            raise MemoryError(f"cannot allocate {nbytes} bytes")
        weakref.finalize(self, _free, self.address).atexit = False
        ctypes.memset(self.address, POISON, nbytes)


class EmulatedDevice:
    name = "emulator"
    emulated = True

    def __init__(
        self,
        settings: Settings,
        *,
        multiprocessors: int = 4,
        reverse: bool = False,
        flags: Sequence[str] = (),
        source: str | None = None,
    ) -> None:
        """`reverse` runs blocks, warps and lanes last to first. `flags` go to the compiler."""
        self.multiprocessors = multiprocessors
        self.reverse = reverse
        self.library = load_library(source or layout.kernel_source(), tuple(flags), settings)
        self.is_open = self.capturing = False
        self.failure: Exception | None = None
        self.launches = 0
        self._allocations: weakref.WeakSet[_Memory] = weakref.WeakSet()

    @property
    def allocated_bytes(self) -> int:
        return sum(memory.nbytes for memory in self._allocations)

    def open(self) -> None:
        self.is_open = True

    def allocate(self, count: int, dtype: DTypeLike) -> Buffer:
        self.refuse_in_capture("allocate")
        memory = _Memory(count * np.dtype(dtype).itemsize)
        self._allocations.add(memory)
        return Buffer(memory.address, count, np.dtype(dtype), memory)

    def allocate_pinned(self, nbytes: int) -> tuple[NDArray[np.uint8], Buffer]:
        self.refuse_in_capture("allocate")
        array = np.full(nbytes, POISON, np.uint8)
        return array, _host_buffer(array)

    def hand_over(self, parts: Sequence[Buffer], dtype: DTypeLike) -> NDArray[Any]:
        """Its arrays are NumPy's."""
        array, stream, done = np.empty(sum(part.count for part in parts), dtype), self.stream(), 0
        for part in parts:
            stream.download(array[done : (done := done + part.count)], part)
        stream.wait()
        return array

    def borrow(self, array: Any) -> Buffer | None:
        fits = isinstance(array, np.ndarray) and array.dtype in (np.int32, np.int64)
        return _host_buffer(array.flatten()) if fits else None

    def stream(self) -> "EmulatedStream":
        return EmulatedStream(self)

    def refuse_in_capture(self, action: str) -> None:
        if self.capturing:
            raise EngineError(f"cannot {action} while a graph is being captured")


class EmulatedStream:
    def __init__(self, device: EmulatedDevice) -> None:
        self._device = device
        self._queued: list[Operation] = []

    def allocate(self, count: int, dtype: DTypeLike) -> Buffer:
        return self._device.allocate(count, dtype)

    def upload(self, target: Buffer, source: NDArray[Any]) -> None:
        self._move(target, _host_buffer(source))

    def download(self, target: NDArray[Any], source: Buffer) -> None:
        self._move(_host_buffer(target), source)

    def copy(self, target: Buffer, source: Buffer) -> None:
        self._move(target, source)

    def _move(self, target: Buffer, source: Buffer) -> None:
        if source.nbytes > target.nbytes:
            raise EngineError(f"a copy of {source.nbytes} bytes into {target.nbytes}")
        to, start, nbytes = target.address, source.address, source.nbytes
        self._queue(lambda: ctypes.memmove(to, start, nbytes), target, source)

    def zero(self, target: Buffer) -> None:
        address, nbytes = target.address, target.nbytes
        self._queue(lambda: ctypes.memset(address, 0, nbytes), target)

    def launch(self, kernel: str, blocks: int, threads: int, *arguments: Argument) -> None:
        device, library = self._device, self._device.library
        bound = min(library.bounds[kernel], MAX_THREADS)
        if not (0 < blocks <= MAX_BLOCKS and 0 < threads <= bound and threads % 32 == 0):
            raise EngineError(f"{kernel}: cannot launch {blocks} blocks of {threads} threads")
        parameters = library.signatures[kernel]
        if len(arguments) != len(parameters):
            raise EngineError(f"{kernel} takes {len(parameters)} arguments, not {len(arguments)}")
        for index, (argument, parameter) in enumerate(zip(arguments, parameters, strict=True)):
            if not _fits(argument, parameter):
                raise EngineError(f"{kernel}: argument {index} is {argument!r}, not {parameter}")
        values = [a.address if isinstance(a, Buffer) else int(a or 0) for a in arguments]

        def run() -> None:
            device.launches += 1
            library.launch(kernel, blocks, threads, values, device.reverse)

        self._queue(run, *(argument for argument in arguments if isinstance(argument, Buffer)))

    def _queue(self, operation: Operation, *buffers: Buffer) -> None:
        owners = [weakref.ref(buffer.owner) for buffer in buffers]

        def checked() -> None:
            if any(owner() is None for owner in owners):
                raise EngineError("memory was freed before the work that uses it ran")
            operation()

        self._queued.append(checked)

    def capture(self, record: Callable[[], object]) -> object:
        earlier, self._queued = self._queued, []
        self._device.capturing = True
        try:
            record()
            return tuple(self._queued)
        finally:
            self._device.capturing, self._queued = False, earlier

    def replay(self, graph: Any) -> None:
        self._queued += graph

    def wait(self) -> None:
        self._device.refuse_in_capture("wait")
        operations, self._queued = self._queued, []
        try:
            for operation in operations if self._device.failure is None else ():
                operation()
        except EngineError as error:
            self._device.failure = error
        if self._device.failure is not None:
            raise EngineError(str(self._device.failure))


def _host_buffer(array: NDArray[Any]) -> Buffer:
    if not array.flags.c_contiguous:
        raise EngineError("a copy needs contiguous host memory")
    owner = array.base if isinstance(array.base, np.ndarray) else array
    return Buffer(array.ctypes.data, array.size, array.dtype, owner)


def _fits(argument: object, parameter: str) -> bool:
    if not parameter.startswith("*"):
        return isinstance(argument, np.generic) and argument.dtype == parameter
    if not isinstance(argument, Buffer):
        return argument is None
    if parameter.startswith("*V"):
        return argument.address % int(parameter[2:]) == 0
    return argument.dtype == parameter[1:] and argument.address % argument.dtype.itemsize == 0
