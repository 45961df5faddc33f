"""A real GPU, through CuPy. No other file knows CuPy, and this one holds no logic of its own."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from raytok.cache import cached
from raytok.engines.cuda import layout
from raytok.engines.cuda.emulator import EmulatedDevice
from raytok.engines.cuda.interface import Argument, Buffer, Device
from raytok.errors import EngineError
from raytok.settings import Settings


class NoDevice(EngineError):
    """This machine has no GPU that raytok can use, which is no cause for a warning."""


def open_device(settings: Settings) -> Device:
    if settings.cuda_emulator:
        return EmulatedDevice(settings)
    try:
        import cupy
    except ImportError as error:
        raise NoDevice(
            f"CuPy does not load ({error}); install the extra cuda12 or cuda13"
        ) from None
    try:
        cupy.cuda.runtime.getDeviceCount()
    except cupy.cuda.runtime.CUDARuntimeError as error:
        raise NoDevice(f"no GPU was found ({error})") from None
    return CupyDevice(cupy, settings)


def compile_cubin(architecture: str, *options: str) -> tuple[bytes, str]:
    """The kernels for `sm_<architecture>`, and the compiler's log. Needs NVRTC, but no GPU."""
    from cupy.cuda import nvrtc

    program = nvrtc.createProgram(layout.kernel_source(), "raytok.cu", (), ())
    try:
        nvrtc.compileProgram(program, ("--std=c++17", f"-arch=sm_{architecture}", *options))
        return nvrtc.getCUBIN(program), nvrtc.getProgramLog(program)
    except nvrtc.NVRTCError as error:
        raise EngineError(f"NVRTC failed: {error}\n{nvrtc.getProgramLog(program)}") from None
    finally:
        nvrtc.destroyProgram(program)


class CupyDevice:
    """The GPU that is current when this is made."""

    emulated = False

    def __init__(self, cupy: Any, settings: Settings) -> None:
        from cupy.cuda import nvrtc

        self.cupy, self.runtime = cupy, cupy.cuda.runtime
        self._id = self.runtime.getDevice()
        properties = self.runtime.getDeviceProperties(self._id)
        self.name: str = properties["name"].decode()
        self.multiprocessors: int = properties["multiProcessorCount"]

        architecture, source = f"{properties['major']}{properties['minor']}", layout.kernel_source()
        key = f"{architecture} {nvrtc.getVersion()} {source}"
        module = cupy.cuda.Module()
        module.load(cached(settings, "kernels", key, lambda: compile_cubin(architecture)[0]))
        self.kernels = {name: module.get_function(name) for name in layout.kernel_bounds(source)}

    @contextmanager
    def current(self) -> Iterator[None]:
        """CUDA keeps a current device for each thread, and the caller's may be another."""
        previous = self.runtime.getDevice()
        self.runtime.setDevice(self._id)
        try:
            yield
        finally:
            if previous != self._id:
                self.runtime.setDevice(previous)

    def allocate(self, count: int, dtype: DTypeLike) -> Buffer:
        # Not from CuPy's pool, which would keep the memory after the engine has gone.
        with self.current():
            memory = self.cupy.cuda.Memory(max(count, 1) * np.dtype(dtype).itemsize)
        return Buffer(memory.ptr, count, np.dtype(dtype), memory)

    def allocate_array(self, count: int, dtype: DTypeLike) -> Buffer:
        with self.current():
            array = self.cupy.empty(count, dtype)
            # The pool may hand out memory that the caller's stream has not finished with.
            self.cupy.cuda.get_current_stream().synchronize()
        return Buffer(array.data.ptr, count, np.dtype(dtype), array)

    def allocate_pinned(self, nbytes: int) -> tuple[NDArray[np.uint8], Buffer]:
        # With unified addressing, kernels reach pinned memory at its host address.
        with self.current():
            memory = self.cupy.cuda.PinnedMemory(nbytes, self.runtime.hostAllocMapped)
        array = np.frombuffer(self.cupy.cuda.PinnedMemoryPointer(memory, 0), np.uint8, nbytes)
        return array, Buffer(memory.ptr, nbytes, array.dtype, memory)

    def stream(self) -> "CupyStream":
        with self.current():
            return CupyStream(self, self.cupy.cuda.Stream(non_blocking=True))


class CupyStream:
    def __init__(self, device: CupyDevice, stream: Any) -> None:
        self._device, self._runtime, self._stream = device, device.runtime, stream

    def upload(self, target: Buffer, source: NDArray[Any]) -> None:
        kind = self._runtime.memcpyHostToDevice
        self._copy(target.address, source.ctypes.data, source.nbytes, kind)

    def download(self, target: NDArray[Any], source: Buffer) -> None:
        kind = self._runtime.memcpyDeviceToHost
        self._copy(target.ctypes.data, source.address, source.nbytes, kind)

    def copy(self, target: Buffer, source: Buffer) -> None:
        kind = self._runtime.memcpyDeviceToDevice
        self._copy(target.address, source.address, source.nbytes, kind)

    def _copy(self, target: int, source: int, nbytes: int, kind: int) -> None:
        if nbytes:
            with self._device.current():
                self._runtime.memcpyAsync(target, source, nbytes, kind, self._stream.ptr)

    def zero(self, target: Buffer) -> None:
        with self._device.current():
            self._runtime.memsetAsync(target.address, 0, target.nbytes, self._stream.ptr)

    def launch(self, kernel: str, blocks: int, threads: int, *arguments: Argument) -> None:
        values = tuple(np.uint64(a.address) if isinstance(a, Buffer) else a for a in arguments)
        with self._device.current():
            self._device.kernels[kernel]((blocks,), (threads,), values, stream=self._stream)

    def capture(self, record: Callable[[], object]) -> object:
        with self._device.current():
            self._stream.begin_capture()
            try:
                record()
            finally:
                graph = self._stream.end_capture()
            graph.upload(self._stream)
        return graph

    def replay(self, graph: Any) -> None:
        with self._device.current():
            graph.launch(self._stream)

    def wait(self) -> None:
        with self._device.current():
            self._stream.synchronize()
