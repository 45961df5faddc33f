"""The emulator must refuse what a card would, or passing under it would prove little."""

import numpy as np
import pytest

from raytok import EngineError, Settings
from raytok.engines.cuda.emulator import EmulatedDevice

pytestmark = pytest.mark.slow

SOURCE = """
#define KERNEL(threads) void
KERNEL(THREADS) fill(int* target, unsigned value) { target[threadIdx.x] = value; }
KERNEL(THREADS) racy(int* target) {
  __shared__ int values[32];
  values[threadIdx.x] = threadIdx.x;
  target[threadIdx.x] = values[0];
}
KERNEL(THREADS) diverge(int* target) { if (threadIdx.x < 7) __syncthreads(); }
KERNEL(THREADS) desert(int* target) { if (threadIdx.x < 32) __syncthreads(); }
KERNEL(THREADS) greedy(int* target) { __shared__ char room[50000]; target[0] = room[0]; }
"""


@pytest.fixture
def device():
    return EmulatedDevice(Settings(), source=SOURCE)


def read(stream, buffer):
    array = np.empty(buffer.count, buffer.dtype)
    stream.download(array, buffer)
    stream.wait()
    return array


def test_new_memory_is_poisoned_and_out_of_the_hosts_reach(device):
    buffer = device.allocate(4, np.uint8)
    assert read(device.stream(), buffer).tolist() == [0xCD] * 4
    with pytest.raises(TypeError):
        memoryview(buffer.owner)


def test_nothing_happens_before_the_wait(device):
    (host, pinned), stream = device.allocate_pinned(128), device.stream()
    stream.launch("fill", 1, 32, pinned.part(0, 32, np.int32), np.uint32(0))
    assert host.all()
    stream.wait()
    assert not host.any()


def test_a_missing_barrier_shows_in_one_of_the_thread_orders(device):
    buffer, stream, seen = device.allocate(32, np.int32), device.stream(), []
    for device.reverse in (False, True):
        stream.launch("racy", 1, 32, buffer)
        seen.append(bool(read(stream, buffer).any()))
    assert seen == [False, True]


@pytest.mark.parametrize(
    ("kernel", "message"), [("diverge", "diverged"), ("desert", "left"), ("greedy", "48 KiB")]
)
def test_a_faulty_kernel_breaks_the_context(device, kernel, message):
    buffer, stream = device.allocate(64, np.int32), device.stream()
    stream.launch(kernel, 1, 64, buffer)
    for waiter in (stream, device.stream()):
        with pytest.raises(EngineError, match=message):
            waiter.wait()


def test_a_launch_must_have_the_exact_types_and_a_legal_shape(device):
    ints, stream, one = device.allocate(512, np.int32), device.stream(), np.uint32(1)
    for arguments in [
        (1, 32, ints, 1),
        (1, 32, ints, np.int32(1)),
        (1, 32, device.allocate(32, np.uint32), one),
        (1, 32, np.zeros(32, np.int32), one),
        (1, 32, ints),
        (0, 32, ints, one),
        (1, 512, ints, one),
    ]:
        with pytest.raises(EngineError, match="fill"):
            stream.launch("fill", *arguments)
    with pytest.raises(EngineError, match="a copy of"):
        stream.upload(ints, np.zeros(513, np.int32))


def test_capture_allows_no_allocation_and_no_wait(device):
    stream = device.stream()
    for action in (stream.wait, lambda: device.allocate(1, np.int32)):
        with pytest.raises(EngineError, match="being captured"):
            stream.capture(action)


def test_a_graph_keeps_its_arguments_but_not_their_memory(device):
    stream, arguments = device.stream(), [device.allocate(32, np.int32), np.uint32(1)]
    graph = stream.capture(lambda: stream.launch("fill", 1, 32, *arguments))
    assert read(stream, arguments[0])[0] != 1
    arguments[1] = np.uint32(2)
    stream.replay(graph)
    assert read(stream, arguments[0])[0] == 1
    arguments.clear()
    stream.replay(graph)
    with pytest.raises(EngineError, match="freed"):
        stream.wait()
