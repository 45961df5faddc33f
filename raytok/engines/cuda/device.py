"""A real GPU, through CuPy. No other file knows CuPy."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from raytok.cache import cached
from raytok.engines.cuda import layout
from raytok.engines.cuda.emulator import EmulatedDevice
from raytok.engines.cuda.interface import DLPACK_CUDA, Argument, Buffer, Device
from raytok.errors import EngineError
from raytok.settings import Settings

_NOT_INITIALIZED, _DRIVER_TOO_OLD, _NO_DEVICE = 3, 35, 100  # of `cudaError_t`


class NoDevice(EngineError):
    """This machine has no GPU that raytok can use, which is no cause for a warning."""


def find_device(settings: Settings) -> Device:
    """The card is not touched until `open`."""
    if settings.cuda_emulator:
        return EmulatedDevice(settings)
    try:
        import cupy
    except ImportError as error:
        raise NoDevice(
            f"CuPy does not load ({error}); install the extra cuda13, or cuda12 for an older driver"
        ) from None
    runtime = cupy.cuda.runtime
    try:
        runtime.getDeviceCount()
    except runtime.CUDARuntimeError as error:
        driver = runtime.driverGetVersion()  # 0 if there is none
        if not driver or error.status in (_NO_DEVICE, _NOT_INITIALIZED):  # the second after a fork
            raise NoDevice(f"no GPU was found ({error})") from None
        if error.status != _DRIVER_TOO_OLD:
            raise EngineError(f"the NVIDIA driver does not work ({error})") from None
        advice = "install raytok's extra cuda12 in place of cuda13, or " * (driver // 1000 == 12)
        raise EngineError(
            f"the NVIDIA driver supports CUDA {_version(driver)}, and CuPy needs CUDA "
            f"{_version(runtime.runtimeGetVersion())}; {advice}upgrade the driver"
        ) from None
    return CupyDevice(cupy, settings)


def _version(number: int) -> str:
    return f"{number // 1000}.{number % 1000 // 10}"


def target_for(architecture: int) -> str:
    """For a card that NVRTC does not know yet, PTX, which the driver then compiles."""
    from cupy.cuda import nvrtc

    known = [other for other in nvrtc.getSupportedArchs() if other <= architecture]
    if not known:
        raise EngineError(f"NVRTC has dropped sm_{architecture}; install the extra cuda12")
    return f"sm_{architecture}" if architecture in known else f"compute_{max(known)}"


def compile_kernels(target: str, *options: str) -> tuple[bytes, str]:
    """Machine code for `sm_N` or PTX for `compute_N`, and the log. Needs NVRTC, but no GPU."""
    from cupy.cuda import nvrtc

    program = nvrtc.createProgram(layout.kernel_source(), "raytok.cu", (), ())
    try:
        nvrtc.compileProgram(program, ("--std=c++17", f"-arch={target}", *options))
        code = nvrtc.getCUBIN(program) if target.startswith("sm_") else nvrtc.getPTX(program)
        return code, nvrtc.getProgramLog(program)
    except nvrtc.NVRTCError as error:
        raise EngineError(f"NVRTC failed: {error}\n{nvrtc.getProgramLog(program)}") from None
    finally:
        nvrtc.destroyProgram(program)


class _Context:
    """Runs calls in one card's context, and then gives the thread back the one that it had.

    `setDevice` cannot do that: a new thread has device 0, and setting it makes a context there.
    """

    def __init__(self, driver: Any) -> None:
        self._get, self._set = driver.ctxGetCurrent, driver.ctxSetCurrent
        self._own = self._get()

    def run(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        if (previous := self._get()) == self._own:
            return function(*arguments, **options)
        self._set(self._own)
        try:
            return function(*arguments, **options)
        finally:
            self._set(previous)


class _Resource:
    """One of CuPy's objects. It is freed in its own context, whichever thread lets go of it."""

    def __init__(self, context: _Context, value: Any) -> None:
        self._context, self.value = context, value

    def __del__(self) -> None:
        try:  # noqa: SIM105, because at exit `contextlib` may be gone
            self._context.run(delattr, self, "value")
        except Exception:  # the context is broken, or the process is ending
            pass


class CupyDevice:
    """The GPU that is current when this is made."""

    emulated = False

    def __init__(self, cupy: Any, settings: Settings) -> None:
        self.cupy, self.runtime, self._settings = cupy, cupy.cuda.runtime, settings
        self._id = self.runtime.getDevice()
        properties = self.runtime.getDeviceProperties(self._id)
        self.name: str = properties["name"].decode()
        self.multiprocessors: int = properties["multiProcessorCount"]
        self._architecture = 10 * properties["major"] + properties["minor"]

    def open(self) -> None:
        from cupy.cuda import nvrtc

        target, source = target_for(self._architecture), layout.kernel_source()
        key = f"{target} {nvrtc.getVersion()} {source}"
        code = cached(self._settings, "kernels", key, lambda: compile_kernels(target)[0])
        self.runtime.setDevice(self._id)  # makes the context
        self._context = _Context(self.cupy.cuda.driver)
        self.run = self._context.run
        module = self.cupy.cuda.Module()
        module.load(code)
        functions = {name: module.get_function(name) for name in layout.kernel_bounds(source)}
        self.kernels = _Resource(self._context, functions)
        self._handed_over = _Resource(self._context, {})

    def make(self, kind: Callable[..., Any], *arguments: Any, **options: Any) -> _Resource:
        return _Resource(self._context, self.run(kind, *arguments, **options))

    def allocate(self, count: int, dtype: DTypeLike) -> Buffer:
        # Not from CuPy's pool, which would keep the memory after the engine has gone.
        memory = self.make(self.cupy.cuda.Memory, max(count, 1) * np.dtype(dtype).itemsize)
        return Buffer(memory.value.ptr, count, np.dtype(dtype), memory)

    def allocate_pinned(self, nbytes: int) -> tuple[NDArray[np.uint8], Buffer]:
        # With unified addressing, kernels reach pinned memory at its host address.
        memory = self.make(self.cupy.cuda.PinnedMemory, nbytes, self.runtime.hostAllocMapped)
        array = np.ctypeslib.as_array((ctypes.c_uint8 * nbytes).from_address(memory.value.ptr))
        return array, Buffer(memory.value.ptr, nbytes, array.dtype, memory)

    def stream(self) -> "CupyStream":
        return CupyStream(self, self.make(self.cupy.cuda.Stream, non_blocking=True))

    def hand_over(self, parts: Sequence[Buffer], dtype: DTypeLike) -> Any:
        return self.run(self._hand_over, parts, dtype)

    def _hand_over(self, parts: Sequence[Buffer], dtype: DTypeLike) -> Any:
        # The pool may give memory that the caller's stream still uses, so that stream fills it.
        array = self.cupy.empty(sum(part.count for part in parts), dtype)
        stream, at = self.cupy.cuda.get_current_stream(), array.data.ptr
        for part in (part for part in parts if part.count):
            kind = self.runtime.memcpyDeviceToDevice
            self.runtime.memcpyAsync(at, part.address, part.nbytes, kind, stream.ptr)
            at += part.nbytes
        # Until an event says that they have been copied, the parts must not go back to the pool.
        held = self._handed_over.value
        for event in [event for event in list(held) if event.done]:
            held.pop(event, None)
        held[stream.record(self.cupy.cuda.Event(disable_timing=True))] = parts
        return array

    def borrow(self, array: Any) -> Buffer | None:
        is_here = tuple(array.__dlpack_device__()) == (DLPACK_CUDA, self._id)
        return self.run(self._borrow, array) if is_here else None

    def _borrow(self, given: Any) -> Buffer | None:
        array = self.cupy.from_dlpack(given)
        if array.dtype not in (np.int32, np.int64):
            return None
        array = self.cupy.ascontiguousarray(array)
        # The caller waits for text anyway, and that cannot come before the ids are written.
        event = self.cupy.cuda.Event(disable_timing=True)
        self.cupy.cuda.get_current_stream().record(event).synchronize()
        return Buffer(array.data.ptr, array.size, array.dtype, array)


class CupyStream:
    def __init__(self, device: CupyDevice, stream: _Resource) -> None:
        self._device, self._runtime, self._run = device, device.runtime, device.run
        self._stream, self._pointer = stream, stream.value.ptr

    def allocate(self, count: int, dtype: DTypeLike) -> Buffer:
        def from_pool() -> Any:
            with self._stream.value:
                return self._device.cupy.empty(count, dtype)

        array = self._run(from_pool)
        return Buffer(array.data.ptr, count, np.dtype(dtype), array)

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
            self._run(self._runtime.memcpyAsync, target, source, nbytes, kind, self._pointer)

    def zero(self, target: Buffer) -> None:
        self._run(self._runtime.memsetAsync, target.address, 0, target.nbytes, self._pointer)

    def launch(self, kernel: str, blocks: int, threads: int, *arguments: Argument) -> None:
        values = tuple(np.uint64(a.address) if isinstance(a, Buffer) else a for a in arguments)
        function = self._device.kernels.value[kernel]
        self._run(function, (blocks,), (threads,), values, stream=self._stream.value)

    def capture(self, record: Callable[[], object]) -> object:
        self._run(self._stream.value.begin_capture)
        try:
            record()
        finally:
            graph = self._device.make(self._stream.value.end_capture)
        self._run(graph.value.upload, self._stream.value)
        return graph

    def replay(self, graph: Any) -> None:
        self._run(graph.value.launch, self._stream.value)

    def wait(self) -> None:
        self._run(self._stream.value.synchronize)
