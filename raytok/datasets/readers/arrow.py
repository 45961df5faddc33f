"""Reads Arrow IPC files, and the streams that `datasets` saves. The unit is a record batch."""

import io
from collections.abc import Iterator
from itertools import islice

import pyarrow as pa

from raytok.datasets.locations import InputFile
from raytok.datasets.readers.columnar import ColumnarReader, Start
from raytok.datasets.readers.reader import TO_THE_END
from raytok.datasets.readers.selection import Selection

_FILE_MAGIC = b"ARROW1"
_BUFFER_BYTES = 64 * 1024


class ArrowReader(ColumnarReader):
    def schema(self, file: InputFile) -> pa.Schema:
        return _open(file).schema

    def units(self, file: InputFile, selection: Selection) -> Iterator[tuple[int, int]] | None:
        if file.is_remote:
            return None
        columns = {path[0] for _, path in selection.sources}
        return (
            (len(batch), sum(batch[name].get_total_buffer_size() for name in columns))
            for batch in self.batches(file, Start(0, 0, selection), TO_THE_END)
        )

    def batches(self, file: InputFile, start: Start, stop: int) -> Iterator[pa.RecordBatch]:
        source = _open(file, is_read_through=True)
        if isinstance(source, pa.ipc.RecordBatchFileReader):
            return map(source.get_batch, range(start.unit, source.num_record_batches))
        return islice(source, start.unit, None)


def _open(
    file: InputFile, is_read_through: bool = False
) -> pa.ipc.RecordBatchFileReader | pa.ipc.RecordBatchStreamReader:
    # Mapped, a batch that is passed over is never read.
    opened = file.open() if file.is_remote else pa.memory_map(file.path)
    source = io.BufferedReader(opened, _BUFFER_BYTES) if file.is_on_hub else opened
    is_file = source.read(len(_FILE_MAGIC)) == _FILE_MAGIC
    source.seek(0)
    reader = pa.ipc.open_file(source) if is_file else pa.ipc.open_stream(source)
    if file.is_on_hub and is_read_through:
        opened.expect(0, file.size)
    return reader


ARROW = ArrowReader()
