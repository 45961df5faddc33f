"""`encode_dataset`: adds a column of ids to Arrow data, whatever holds it."""

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import ray
from ray.exceptions import RayError

from raytok.data.documents import Documents, as_binary, holds_text
from raytok.datasets.readers.reader import BYTES_PER_ROW
from raytok.datasets.writers import IDS_FIELD
from raytok.engines.options import EncodeOptions
from raytok.errors import InputError
from raytok.pool.client.dispatcher import Call, Dispatcher
from raytok.pool.client.retry import Retry
from raytok.pool.protocol import Request
from raytok.settings import MIB

CHUNK_BYTES = 4 * MIB
CHUNKS_PER_WORKER = 2


def encode_dataset(
    data: Any, encoder: "TableEncoder", in_ray_task: Callable[[pa.Table], pa.Table]
) -> Any:
    """`in_ray_task` does what `encoder.table` does, but can be pickled."""

    def is_a(module: str, name: str) -> bool:
        """Without importing a library that the caller is not using."""
        return isinstance(data, getattr(sys.modules.get(module), name, ()))

    if isinstance(data, pa.Table):
        return encoder.table(data)
    if isinstance(data, pa.RecordBatch):
        return encoder.table(pa.table(data))
    if is_a("ray.data", "Dataset"):
        return data.map_batches(in_ray_task, batch_format="pyarrow", batch_size=None)
    if is_a("datasets", "Dataset"):
        encoder.schema(data.data.schema)
        ids = encoder.table(data.select_columns(encoder.column).with_format("arrow")[:])
        return data.add_column(IDS_FIELD.name, ids[IDS_FIELD.name])
    if is_a("pyarrow.dataset", "Dataset"):
        data = data.scanner(batch_size=4096, batch_readahead=1, fragment_readahead=1).to_reader()
    if isinstance(data, pa.RecordBatchReader):
        return pa.RecordBatchReader.from_batches(encoder.schema(data.schema), encoder.batches(data))
    raise InputError(
        f"expected a pyarrow Table, RecordBatchReader or Dataset, or a Hugging Face or Ray Data "
        f"Dataset; got {type(data).__name__}"
    )


def _checked(column: str, schema: pa.Schema) -> str:
    if schema.names.count(column) != 1:
        raise InputError(f'no column "{column}" (it has {", ".join(schema.names)}); pass column=')
    if not holds_text(kind := schema.field(column).type):
        raise InputError(f'column "{column}" holds {kind}, not text')
    if IDS_FIELD.name in schema.names:
        raise InputError(f'there is a column "{IDS_FIELD.name}" already; drop or rename it')
    return column


class TableEncoder:
    """Keeps a few chunks at each worker, and gives results in order. Null text gets null ids."""

    def __init__(self, dispatcher: Dispatcher, column: str, options: EncodeOptions) -> None:
        self._dispatcher, self.column, self._options = dispatcher, column, options

    def schema(self, schema: pa.Schema) -> pa.Schema:
        _checked(self.column, schema)
        return schema.append(IDS_FIELD)

    def table(self, table: pa.Table) -> pa.Table:
        text = table.select([_checked(self.column, table.schema)])
        chunks = [batch[IDS_FIELD.name] for batch in self.batches(text.to_batches())]
        return table.append_column(IDS_FIELD, pa.chunked_array(chunks, IDS_FIELD.type))

    def batches(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        window: deque[Callable[[], pa.RecordBatch]] = deque()
        first_row = 0
        for batch in batches:
            text = as_binary(batch[self.column])
            documents = Documents.of(text.fill_null(b"") if text.null_count else text)
            for start, stop in documents.runs(CHUNK_BYTES, BYTES_PER_ROW):
                chunk = documents.slice(start, stop)
                request = Request("encode_batch", chunk, chunk.nbytes, self._options)
                call = self._send(request)
                window.append(
                    partial(self._finish, call, request, batch[start:stop], first_row + start)
                )
                while len(window) > CHUNKS_PER_WORKER * len(self._dispatcher.policy.usable):
                    yield window.popleft()()
            first_row += len(batch)
        while window:
            yield window.popleft()()

    def _send(self, request: Request, is_retry: bool = False) -> Call:
        return self._dispatcher.send_to(self._dispatcher.choose(request.nbytes), request, is_retry)

    def _fetch(self, call: Call, request: Request, name: str) -> pa.Array:
        retry = Retry(self._dispatcher, name)
        while True:
            try:
                # A copy. Mapped, the chunks that the caller keeps would fill the object store.
                return pa.concat_arrays([ray.get(call.ref)])
            except RayError as error:
                retry.after(call.worker, error)
            call = self._send(request, is_retry=True)

    def _finish(
        self, call: Call, request: Request, batch: pa.RecordBatch, first_row: int
    ) -> pa.RecordBatch:
        name = f"the rows from {first_row} on"
        try:
            ids = self._fetch(call, request, name)
        except InputError as error:
            raise InputError(f"in {name}, {error}") from None
        if (text := batch[self.column]).null_count or pa.types.is_dictionary(text.type):
            nulls = as_binary(text).is_null().to_numpy(zero_copy_only=False)
            ids = ids.take(pa.array(np.arange(len(ids)), mask=nulls))
        return batch.append_column(IDS_FIELD, ids)
