"""The CUDA engine: divides a batch into jobs, and keeps several lanes busy with them.

Each job in flight has a host thread, which fills its lane's pinned buffer, waits for the graph
and moves the ids out. So both host copies, both transfers and the kernels all overlap.
"""

import queue
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import numpy as np

from raytok.cache import Tables, cached_tables
from raytok.data.documents import Documents
from raytok.data.rows import Rows, offsets_of
from raytok.engines.base import NO_LIMIT, Encoded
from raytok.engines.cuda import layout, workspace
from raytok.engines.cuda.interface import Buffer, Device
from raytok.engines.cuda.lane import Lane, MalformedText
from raytok.engines.cuda.steps import Pipeline, lower
from raytok.engines.cuda.tables import compile_tables
from raytok.engines.options import EncodeOptions
from raytok.errors import EngineError, InputError
from raytok.loading.reference import Reference
from raytok.settings import MIB, Settings

MAX_LANES = 8
MIN_LANES = 3
"""For copying in, encoding and copying out. Jobs shrink before lanes fall below this."""
BLOCKS_PER_MULTIPROCESSOR = 8
"""A full job has enough blocks to fill the card once."""

T = TypeVar("T")


class DeviceRows(NamedTuple):
    """Row `i` is `ids[offsets[i]:offsets[i + 1]]`. Both arrays are on the GPU, and speak DLPack."""

    ids: Any
    offsets: Any


class CudaEngine:
    kind = "cuda"
    cut_tables = decoder = None
    max_call_bytes = NO_LIMIT  # it divides a batch itself, to keep its lanes busy

    def __init__(self, reference: Reference, device: Device, settings: Settings) -> None:
        self.name = "cuda-emulated" if device.emulated else "cuda"
        self.device = device
        self.broken = False
        """The CUDA context has failed for good. Only a new process can use the card again."""
        self.pipeline = lower(reference)
        tables = cached_tables(
            settings, "tables", reference.key, lambda: compile_tables(self.pipeline, reference)
        )
        self.capacity, self.lane_count = _fit(
            device, self.pipeline, tables, settings.cuda_memory_bytes
        )
        self.max_document_bytes = self.capacity - workspace.row_bytes(layout.MAX_FRAME_IDS)

        self.tables = {name: self._to_device(table) for name, table in tables.items()}
        self._idle: queue.LifoQueue[Lane] = queue.LifoQueue()  # the last lane used is in cache
        for _ in range(self.lane_count):
            self._idle.put(Lane(device, self.pipeline, self.tables, self.capacity))
        self._threads = ThreadPoolExecutor(self.lane_count, "raytok-lane")

    def encode(self, documents: Documents, options: EncodeOptions) -> Encoded:
        frame = len(options.before) + len(options.after)
        # Room for the most ids there could be. Pages that are never written cost nothing.
        most = documents.nbytes * workspace.growth(self.pipeline) + len(documents) * frame
        ids, offsets = np.empty(most, np.int32), np.zeros(len(documents) + 1, np.int64)
        unfinished: dict[int, Sequence[int]] = {}
        reasons: set[str] = set()
        runs = self._runs(documents, options)
        # Where a job's ids go is known once the jobs before it have been counted.
        bases: list[Future[int]] = [Future() for _ in range(len(runs) + 1)]
        bases[0].set_result(0)

        def run(lane: Lane, index: int) -> None:
            start, stop = runs[index]
            job, outcome = documents.slice(start, stop), None
            try:
                if job.nbytes <= self.max_document_bytes:
                    outcome = lane.run(job, options)
            finally:
                base = bases[index].result()
                bases[index + 1].set_result(base + (len(outcome.ids) if outcome else 0))
            if outcome is None:
                job.check_utf8()
                offsets[start + 1 : stop + 1] = base
                unfinished[start] = (0, job.nbytes - 1)
                reasons.add("no safe cut")
                return
            ids[base : base + len(outcome.ids)] = outcome.ids
            offsets[start + 1 : stop + 1] = outcome.offsets[1:] + np.int64(base)
            unfinished.update({start + row: places for row, places in outcome.unfinished.items()})
            reasons.update(outcome.reasons)

        self._on_lanes(documents, run, len(runs))
        ids.resize(offsets[-1], refcheck=False)
        return Encoded(Rows(ids, offsets), unfinished, reasons)

    def encode_to_device(
        self, documents: Documents, options: EncodeOptions, finish: Callable[[Documents], Rows]
    ) -> tuple[DeviceRows, dict[str, int]]:
        """Also counts what was finished here. A job with any trouble is left to `finish`."""
        runs = self._runs(documents, options)
        jobs = [documents.slice(start, stop) for start, stop in runs]

        def run(lane: Lane, index: int) -> tuple[Buffer, Any] | None:
            if jobs[index].nbytes > self.max_document_bytes:
                documents.check_utf8()
                return None
            outcome = lane.run(jobs[index], options, deliver_ids=False)
            if outcome.unfinished:
                return None
            return self._gather(lane, [outcome.ids_on_device]), np.diff(outcome.offsets)

        buffers, lengths, finished = [], [np.zeros(0, np.int64)], Counter(calls=1)
        for job, result in zip(jobs, self._on_lanes(documents, run, len(jobs)), strict=True):
            if result is None:
                rows = finish(job)
                result = self._to_device(rows.ids, keep=True), np.diff(rows.offsets)
            else:
                finished.update(bytes=job.nbytes, tokens=result[0].count)
            buffers.append(result[0])
            lengths.append(result[1])
        with self.lane() as lane:
            ids = buffers[0] if len(buffers) == 1 else self._gather(lane, buffers)
        offsets = self._to_device(offsets_of(np.concatenate(lengths)), keep=True)
        return DeviceRows(ids.owner, offsets.owner), finished

    def upload(self, rows: Rows) -> DeviceRows:
        return DeviceRows(*(self._to_device(a, keep=True).owner for a in (rows.ids, rows.offsets)))

    @contextmanager
    def lane(self, taken: Lane | None = None) -> Iterator[Lane]:
        lane = taken or self._idle.get()
        try:
            yield lane
        except BaseException:
            try:
                lane.stream.wait()  # its buffers must be at rest before the next job
            except Exception:
                self.broken = True
            raise
        finally:
            self._idle.put(lane)

    def _runs(self, documents: Documents, options: EncodeOptions) -> list[tuple[int, int]]:
        frame = len(options.before) + len(options.after)
        if self.broken:
            raise EngineError("its CUDA context is broken")
        if frame > layout.MAX_FRAME_IDS:
            raise EngineError(f"it can put at most {layout.MAX_FRAME_IDS} ids around a document")
        row_bytes = workspace.row_bytes(frame)
        return list(documents.runs(self.max_document_bytes + row_bytes, row_bytes))

    def _on_lanes(self, documents: Documents, run: Callable[[Lane, int], T], jobs: int) -> list[T]:
        def task(taken: Lane, index: int) -> T:
            with self.lane(taken) as lane:
                return run(lane, index)

        try:
            if jobs == 1:
                return [task(self._idle.get(), 0)]
            # Lanes are taken here, in order, so a job never holds one that an earlier job needs.
            futures = [self._threads.submit(task, self._idle.get(), i) for i in range(jobs)]
            wait(futures)
            return [future.result() for future in futures]
        except (MalformedText, InputError):
            documents.refuse_bad_text()

    def _gather(self, lane: Lane, buffers: list[Buffer]) -> Buffer:
        starts = offsets_of([buffer.count for buffer in buffers]).tolist()
        whole = self.device.allocate_array(starts[-1], np.int32)
        for buffer, start in zip(buffers, starts, strict=False):
            lane.stream.copy(whole.part(start, buffer.count), buffer)
        lane.stream.wait()
        return whole

    def _to_device(self, array: Any, keep: bool = False) -> Buffer:
        allocate = self.device.allocate_array if keep else self.device.allocate
        buffer, stream = allocate(len(array), array.dtype), self.device.stream()
        stream.upload(buffer, array)
        stream.wait()
        return buffer


def _fit(device: Device, pipeline: Pipeline, tables: Tables, limit: int) -> tuple[int, int]:
    """The bytes in a full job, and the number of lanes, that keep within `limit`."""
    table_bytes = sum(table.nbytes for table in tables.values())
    blocks = device.multiprocessors * BLOCKS_PER_MULTIPROCESSOR
    capacity = layout.BLOCK_BYTES << (blocks.bit_length() - 1)
    while True:
        lane_bytes = workspace.device_bytes(pipeline, capacity)
        lanes = min((limit - table_bytes) // lane_bytes, MAX_LANES)
        if lanes >= MIN_LANES:
            return capacity, lanes
        if capacity == layout.BLOCK_BYTES:
            needed = table_bytes + MIN_LANES * lane_bytes
            raise EngineError(
                f"it needs {needed / MIB:.1f} MiB of device memory at least, "
                f"and cuda_memory_bytes allows {limit / MIB:.1f} MiB"
            )
        capacity //= 2
