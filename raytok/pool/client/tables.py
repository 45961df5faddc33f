"""`encode_dataset`: adds a column of ids to Arrow data, whatever holds it."""

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, TypeVar

import pyarrow as pa
import ray
from ray.exceptions import RayError

from raytok.data.documents import Documents, as_binary, holds_text
from raytok.datasets.readers.reader import BYTES_PER_ROW
from raytok.datasets.tables import (
    MAX_FRAGMENT_BYTES,
    Fragment,
    encode_fragment,
    fragments_of,
    with_ids,
)
from raytok.datasets.writers import IDS_FIELD
from raytok.engines.options import EncodeOptions
from raytok.errors import InputError
from raytok.pool.client.dispatcher import Call, Dispatcher
from raytok.pool.client.retry import Retry
from raytok.pool.protocol import Request
from raytok.settings import MIB

CHUNK_BYTES = 4 * MIB

T = TypeVar("T")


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
        if fragments := fragments_of(data):
            schema = encoder.schema(data.schema)
            return pa.RecordBatchReader.from_batches(schema, encoder.fragments(fragments))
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

    def batches(self, batches: Iterable[pa.RecordBatch], row: int = 0) -> Iterator[pa.RecordBatch]:
        """`row` is the number of the first."""
        return self._in_order(self._send_chunks(batches, row))

    def fragments(self, fragments: Iterable[Fragment]) -> Iterator[pa.RecordBatch]:
        """Workers read them. One that a worker cannot read passes through this process."""
        row = 0
        for fragment, batches in self._in_order(map(self._send_fragment, fragments)):
            for batch in self.batches(fragment.batches(), row) if batches is None else batches:
                row += len(batch)
                yield batch

    def _in_order(self, sent: Iterable[Callable[[], T]]) -> Iterator[T]:
        window: deque[Callable[[], T]] = deque()
        for fetch in sent:
            window.append(fetch)
            while len(window) > sum(r.job_slots + 1 for r in self._dispatcher.policy.usable):
                yield window.popleft()()
        while window:
            yield window.popleft()()

    def _send_chunks(
        self, batches: Iterable[pa.RecordBatch], row: int
    ) -> Iterator[Callable[[], pa.RecordBatch]]:
        for batch in batches:
            text = as_binary(batch[self.column])
            documents = Documents.of(text.fill_null(b"") if text.null_count else text)
            for start, stop in documents.runs(CHUNK_BYTES, BYTES_PER_ROW):
                chunk = documents.slice(start, stop)
                request = Request("encode_batch", chunk, chunk.nbytes, self._options)
                fetch = self._send(request, f"the rows from {row + start} on")
                yield partial(self._finish_chunk, fetch, batch[start:stop])
            row += len(batch)

    def _finish_chunk(self, fetch: Callable[[], pa.Array], batch: pa.RecordBatch) -> pa.RecordBatch:
        # A copy. Mapped, the chunks that the caller keeps would fill the object store.
        return with_ids(batch, self.column, pa.concat_arrays([fetch()]))

    def _send_fragment(self, fragment: Fragment) -> Callable[[], tuple[Fragment, Any]]:
        if fragment.nbytes > MAX_FRAGMENT_BYTES:
            return lambda: (fragment, None)
        run = partial(encode_fragment, fragment=fragment, column=self.column, options=self._options)
        fetch = self._send(Request("run_task", run, fragment.nbytes), fragment.source.path)
        return lambda: (fragment, (got := fetch()) and (pa.concat_batches([b]) for b in got))

    def _send(self, request: Request, name: str) -> Callable[[], Any]:
        """Returns what waits for the result."""
        dispatcher = self._dispatcher

        def fetch(call: Call) -> Any:
            retry = Retry(dispatcher, name)
            while True:
                try:
                    return ray.get(call.ref)
                except InputError as error:
                    raise InputError(f"in {name}, {getattr(error, 'cause', error)}") from None
                except RayError as error:
                    retry.after(call.worker, error)
                call = dispatcher.send_to(dispatcher.choose(request.nbytes), request)

        return partial(fetch, dispatcher.send_to(dispatcher.choose(request.nbytes), request, False))
