"""The memory that one job needs, sized for the worst text and allocated once."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import DTypeLike

from raytok.engines.cuda import layout
from raytok.engines.cuda.interface import Buffer, Device
from raytok.engines.cuda.steps import Pipeline

_TALLY_WORDS = len(layout.MERGE_QUEUES) + len(layout.REASONS)


def growth(pipeline: Pipeline) -> int:
    """The most that prefixes can multiply a text's size by, and so its tokens to a byte."""
    return 2 if pipeline.prefix else 1


def row_bytes(frame_ids: int) -> int:
    """The share of a workspace's capacity that a document takes besides its text."""
    return 4 + frame_ids


def device_bytes(pipeline: Pipeline, capacity: int) -> int:
    return sum(n * np.dtype(dtype).itemsize for n, dtype in _buffers(pipeline, capacity).values())


class Workspace:
    def __init__(self, device: Device, pipeline: Pipeline, capacity: int) -> None:
        self._pipeline = pipeline
        self._buffers = {
            name: device.allocate(*shape) for name, shape in _buffers(pipeline, capacity).items()
        }
        self.queues = [self[name] for name in layout.MERGE_QUEUES]
        self.inbox, self._inbox = device.allocate_pinned(self["job"].nbytes)
        self.inbox[:] = 0
        self.outbox, outbox = device.allocate_pinned(self["result"].nbytes)
        self.outbox_on_device = outbox.part(0, outbox.count // 4, np.int32)
        marks, self._marks = device.allocate_pinned(3 * capacity * growth(pipeline) // 8)
        self.marks = marks.view(np.uint64).reshape(3, -1)
        """For the three bitmaps that the host reads when the kernels have given up on something."""

    def __getitem__(self, name: str) -> Buffer:
        return self._buffers[name]

    def scratch_for(self, size: int) -> tuple[Buffer, Buffer, Iterator[Buffer]]:
        """What a job of this size class must zero, and in that the tally and the bitmaps."""
        count, words = _bitmaps(self._pipeline, size)
        scratch = self["scratch"].part(0, _TALLY_WORDS + count * words)
        bitmaps = (scratch.part(_TALLY_WORDS + i * words, words) for i in range(count))
        return scratch, scratch.part(0, _TALLY_WORDS), bitmaps


def _bitmaps(pipeline: Pipeline, size: int) -> tuple[int, int]:
    """How many: four to begin with, one for each step, and five to move into. And their words."""
    count = 4 + len(pipeline.steps) + (5 if pipeline.prefix else 0)
    return count, size * growth(pipeline) // 32


def _buffers(pipeline: Pipeline, capacity: int) -> dict[str, tuple[int, DTypeLike]]:
    grown = capacity * growth(pipeline)
    bitmap_count, bitmap_words = _bitmaps(pipeline, capacity)
    buffers: dict[str, tuple[int, DTypeLike]] = {
        "job": (layout.job_offsets_at(capacity) + 32, np.uint8),
        "slots": (capacity, np.uint32),
        "scratch": (_TALLY_WORDS + bitmap_count * bitmap_words, np.uint32),
        "counts": (grown // layout.BLOCK_BYTES, np.int32),
        "result": (layout.result_ids_at(0) + 4 * grown, np.uint8),
    }
    for queue, shortest_piece in layout.MERGE_QUEUES.items():
        buffers[queue] = (grown // shortest_piece, np.int32)
    if pipeline.prefix:
        buffers["grown_job"] = (layout.job_offsets_at(grown) + 32, np.uint8)
        buffers["grown_slots"] = (grown, np.uint32)
    return buffers
