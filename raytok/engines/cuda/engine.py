"""The CUDA engine: its tables on the card, its lanes, and how much memory those may take."""

from collections.abc import Callable
from typing import Any, TypeVar

from raytok.cache import Tables, cached_tables, within
from raytok.data.documents import Documents
from raytok.data.rows import Rows
from raytok.engines.base import NO_LIMIT, Fallback
from raytok.engines.cuda import layout, workspace
from raytok.engines.cuda.call import Call
from raytok.engines.cuda.decoder import CudaDecoder
from raytok.engines.cuda.interface import Buffer, Device, DeviceRows
from raytok.engines.cuda.lane import Lane, MalformedText
from raytok.engines.cuda.lanes import Lanes
from raytok.engines.cuda.steps import Pipeline, lower
from raytok.engines.cuda.tables import compile_tables
from raytok.engines.native import _native
from raytok.engines.native.engine import NativeDecoder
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


class CudaEngine:
    kind = "cuda"
    decoder = None  # one row, or a stream, is never worth a launch
    max_document_bytes = max_call_bytes = NO_LIMIT  # it divides documents and batches itself

    def __init__(self, reference: Reference, device: Device, settings: Settings) -> None:
        self.name = "cuda-emulated" if device.emulated else "cuda"
        self.device, self.pipeline = device, lower(reference)
        tables = cached_tables(
            settings, "tables", reference.key, lambda: compile_tables(self.pipeline, reference)
        )
        self.cut_tables, decoding = within(tables, "host.cuts"), within(tables, "host.decoder")
        self._cuts = _native.Cuts(self.cut_tables)
        tables = {name: table for name, table in tables.items() if not name.startswith("host.")}
        self.capacity, lane_count = _fit(device, self.pipeline, tables, settings.cuda_memory_bytes)
        self.job_bytes = self.capacity - workspace.row_bytes(layout.MAX_FRAME_IDS)

        device.open()  # only now, when nothing is left to refuse
        self.tables = {name: self._to_device(table) for name, table in tables.items()}
        self.lanes = Lanes(
            [Lane(device, self.pipeline, self.tables, self.capacity) for _ in range(lane_count)]
        )
        self.batch_decoder = None
        if decoding:
            host = NativeDecoder(decoding, reference)
            self.batch_decoder = CudaDecoder(self.lanes, self.tables, self.capacity, host)

    @property
    def broken(self) -> bool:
        return self.lanes.broken

    def encode(self, documents: Documents, options: EncodeOptions, fallback: Fallback) -> Rows:
        return self._call(documents, options, fallback, lambda call: call.to_host(self.lanes))

    def encode_to_device(
        self, documents: Documents, options: EncodeOptions, fallback: Fallback
    ) -> DeviceRows:
        return self._call(
            documents, options, fallback, lambda call: call.to_device(self.lanes, self.device)
        )

    def hand_over(self, rows: Rows) -> DeviceRows:
        arrays = rows.ids, rows.offsets
        parts = self.lanes.map(lambda lane, index: lane.upload(arrays[index]), 2)
        return DeviceRows(*(self.device.hand_over([part], part.dtype) for part in parts))

    def fetch(self, buffer: Buffer) -> Any:
        return self.lanes.map(lambda lane, _: lane.download(buffer), 1)[0]

    def plan(self, documents: Documents, options: EncodeOptions, fallback: Fallback) -> Call:
        if len(options.before) + len(options.after) > layout.MAX_FRAME_IDS:
            raise EngineError(f"it can put at most {layout.MAX_FRAME_IDS} ids around a document")
        return Call(documents, options, fallback, self._cuts, self.job_bytes)

    def _call(
        self,
        documents: Documents,
        options: EncodeOptions,
        fallback: Fallback,
        run: Callable[[Call], T],
    ) -> T:
        try:
            return run(self.plan(documents, options, fallback))
        except (MalformedText, _native.BadText):
            documents.refuse_bad_text()
        except InputError:
            documents.check_utf8()  # to name the caller's row, and not the fallback's
            raise

    def _to_device(self, array: Any) -> Buffer:
        buffer, stream = self.device.allocate(len(array), array.dtype), self.device.stream()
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
