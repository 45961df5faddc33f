"""As much of CuPy as `device.py` uses, on a pretended machine with four cards.

Each call is checked against the signature of the CuPy that is installed. As in CUDA 12, a thread
with no context gets one on its device, which starts as 0, with its first call that needs one.
Streams run only when something waits for them. The emulator runs the kernels.
"""

import ctypes
import inspect
import re
import threading
import weakref
from functools import reduce, wraps
from types import SimpleNamespace

import cupy
import numpy as np

from raytok import Settings
from raytok.engines.cuda.emulator import EmulatedDevice

C_TYPES = {"int": int, "intptr_t": int, "size_t": int, "bytes": bytes}


def signature_of(real):
    """Cython keeps most signatures only in the docstring, with their C types."""
    declared = re.match(r"[\w.]+\((.*?)\)", real.__doc__ or "")
    try:
        return inspect.signature(real)
    except ValueError:
        parameters, passing = [], inspect.Parameter.POSITIONAL_OR_KEYWORD
    for text in filter(None, declared[1].split(", ")):
        *kind, name = text.partition("=")[0].split()
        default = None if "=" in text else inspect.Parameter.empty
        if name == "*":
            passing = inspect.Parameter.KEYWORD_ONLY
        else:
            annotation = C_TYPES.get(" ".join(kind), object)
            parameters.append(
                inspect.Parameter(name, passing, default=default, annotation=annotation)
            )
    return inspect.Signature(parameters)


def like(path):
    """Refuses a call that CuPy's own `path` would refuse."""
    real = reduce(getattr, path.split("."), cupy)
    signature = signature_of(real)

    def decorate(stand_in):
        @wraps(stand_in)
        def checked(*arguments, **options):
            bound = signature.bind(*arguments[isinstance(real, type) :], **options)
            for name, value in bound.arguments.items():
                kind = signature.parameters[name].annotation
                assert kind not in (int, bytes) or type(value) is kind, f"{path}: {name}={value!r}"
            return stand_in(*arguments, **options)

        return checked

    return decorate


class Machine:
    def __init__(self):
        self.emulator = EmulatedDevice(Settings())
        self.architecture, self.driver_version, self.error = (9, 0), 13000, None
        self.contexts = set()
        """The cards that have one."""
        self.loaded_code, self.freed_on = [], set()
        self.thread = threading.local()
        self.default_streams = {}
        self.memories, self.streams = weakref.WeakValueDictionary(), weakref.WeakValueDictionary()
        self.cupy = _modules(self)

    def device(self):
        return getattr(self.thread, "context", None) or getattr(self.thread, "device", 0) + 1

    def touch(self, card=None):
        """A call that needs a context, and that of `card` if one is given."""
        self.thread.context = self.device()  # a card's number, plus one
        self.contexts.add(current := self.thread.context - 1)
        assert card in (None, current), f"something of card {card} was used on card {current}"
        return current

    def owner_of(self, address):
        found = (m for start, m in list(self.memories.items()) if 0 <= address - start <= m.size)
        return next(found, None)


def _modules(machine):
    real_runtime, library = cupy.cuda.runtime, machine.emulator.library

    class Memory:
        @like("cuda.Memory")
        def __init__(self, size):
            self.card, self.size = machine.touch(), size
            self.bytes = np.full(size + 16, 0xCD, np.uint8)
            self.ptr = self.bytes.ctypes.data
            machine.memories[self.ptr] = self

        def __del__(self):
            machine.freed_on.add(machine.touch())

    class PinnedMemory(Memory):
        @like("cuda.PinnedMemory")
        def __init__(self, size, flags=0):
            assert flags & real_runtime.hostAllocMapped
            super().__init__(size)

    class Array:
        """From the pool, so freeing it calls nothing."""

        def __init__(self, values):
            self.card, self.values = machine.touch(), values
            self.shape, self.dtype = values.shape, values.dtype
            self.data = SimpleNamespace(ptr=values.ctypes.data)
            self.size = values.size

        def __len__(self):
            return len(self.values)

        def __getitem__(self, index):
            return Array(self.values[index])

        def __dlpack_device__(self):
            return 2, self.card

        def __dlpack__(self, dl_device=None, **options):
            assert dl_device == (1, 0), "only a copy on the host can be had"
            return self.get().__dlpack__(**options)

        def get(self):
            current_stream().run()
            return self.values.copy()

    class Event:
        @like("cuda.Event")
        def __init__(self, disable_timing=False):
            self.card, self.done = machine.touch(), False

        @like("cuda.Event.synchronize")
        def synchronize(self):
            self.stream.waits += 1
            self.stream.run()

    class Stream:
        @like("cuda.Stream")
        def __init__(self, non_blocking=False):
            self.card, self.ptr, self.queued, self.waits = machine.touch(), id(self), [], 0
            machine.streams[self.ptr] = self

        def __enter__(self):
            machine.touch(self.card)
            self.outer, machine.thread.stream = getattr(machine.thread, "stream", None), self

        def __exit__(self, *_):
            machine.thread.stream = self.outer

        def queue(self, operation):
            machine.touch(self.card)
            self.queued.append(operation)

        def run(self):
            while self.queued:
                self.queued.pop(0)()

        @like("cuda.Stream.synchronize")
        def synchronize(self):
            machine.touch(self.card)
            self.waits += 1
            self.run()

        @like("cuda.Stream.record")
        def record(self, event):
            event.stream = self
            self.queue(lambda: setattr(event, "done", True))
            return event

        @like("cuda.Stream.begin_capture")
        def begin_capture(self):
            machine.touch(self.card)
            self.earlier, self.queued = self.queued, []

        @like("cuda.Stream.end_capture")
        def end_capture(self):
            graph, self.queued = Graph(self.queued), self.earlier
            return graph

    class Graph:
        def __init__(self, operations):
            self.card, self.operations = machine.touch(), operations

        @like("cuda.Graph.upload")
        def upload(self, stream):
            machine.touch(self.card)

        @like("cuda.Graph.launch")
        def launch(self, stream):
            for operation in self.operations:
                stream.queue(operation)

    class Module:
        @like("cuda.Module.load")
        def load(self, cubin):
            self.card = machine.touch()
            machine.loaded_code.append(cubin)

        @like("cuda.Module.get_function")
        def get_function(self, name):
            assert name.encode() in machine.loaded_code[-1]

            def call(grid, block, args, *, stream):  # CuPy publishes no signature for this
                assert getattr(machine.thread, "context", None) == self.card + 1  # a driver call
                sizes = [
                    8 if kind[0] == "*" else int(kind[1:]) for kind in library.signatures[name]
                ]
                assert [8 if value is None else value.nbytes for value in args] == sizes
                values = [int(value or 0) for value in args]
                stream.queue(lambda: library.launch(name, *grid, *block, values, False))

            return call

    class CUDARuntimeError(RuntimeError):
        def __init__(self, status):
            super().__init__(str(real_runtime.CUDARuntimeError(status)))
            self.status = status

    @like("cuda.runtime.getDeviceCount")
    def get_device_count():
        if machine.error:
            raise CUDARuntimeError(machine.error)
        return 4

    @like("cuda.runtime.setDevice")
    def set_device(device):
        machine.thread.device, machine.thread.context = device, None
        machine.touch()

    @like("cuda.runtime.getDeviceProperties")
    def get_device_properties(device):
        major, minor = machine.architecture
        return {"name": b"Stand-in", "multiProcessorCount": 1, "major": major, "minor": minor}

    @like("cuda.runtime.memcpyAsync")
    def memcpy_async(dst, src, size, kind, stream):
        is_from_card = kind != real_runtime.memcpyHostToDevice
        source = is_from_card and weakref.ref(machine.owner_of(src))

        def copy():
            assert not source or source(), "memory was freed before it was copied"
            ctypes.memmove(dst, src, size)

        machine.streams[stream].queue(copy)

    @like("cuda.runtime.memsetAsync")
    def memset_async(ptr, value, size, stream):
        machine.streams[stream].queue(lambda: ctypes.memset(ptr, value, size))

    @like("cuda.get_current_stream")
    def current_stream():
        if (card := machine.device() - 1) not in machine.default_streams:
            machine.default_streams[card] = Stream()
        return getattr(machine.thread, "stream", None) or machine.default_streams[card]

    class Block:
        def __init__(self, size):
            self.size = size

    def array(values):
        result = Array(np.array(values))
        result.block = machine.memories[result.data.ptr] = Block(result.values.nbytes)
        return result

    @like("from_dlpack")
    def from_dlpack(array):
        return array

    def contiguous(given):
        return given if given.values.flags.c_contiguous else array(given.get())

    runtime = SimpleNamespace(
        **{name: value for name, value in vars(real_runtime).items() if type(value) is int},
        CUDARuntimeError=CUDARuntimeError,
        getDeviceCount=get_device_count,
        getDevice=like("cuda.runtime.getDevice")(lambda: machine.device() - 1),
        setDevice=set_device,
        getDeviceProperties=get_device_properties,
        driverGetVersion=like("cuda.runtime.driverGetVersion")(lambda: machine.driver_version),
        runtimeGetVersion=like("cuda.runtime.runtimeGetVersion")(lambda: 13000),
        memcpyAsync=memcpy_async,
        memsetAsync=memset_async,
    )
    driver = SimpleNamespace(
        ctxGetCurrent=like("cuda.driver.ctxGetCurrent")(
            lambda: getattr(machine.thread, "context", None) or 0
        ),
        ctxSetCurrent=like("cuda.driver.ctxSetCurrent")(
            lambda ctx: setattr(machine.thread, "context", ctx)
        ),
    )
    classes = {kind.__name__: kind for kind in (Memory, PinnedMemory, Stream, Event, Module)}
    return SimpleNamespace(
        cuda=SimpleNamespace(
            runtime=runtime, driver=driver, get_current_stream=current_stream, **classes
        ),
        array=array,
        empty=like("empty")(lambda shape, dtype: array(np.full(shape, 0x4D4D, dtype))),
        from_dlpack=from_dlpack,
        ascontiguousarray=like("ascontiguousarray")(contiguous),
    )
