"""Parquet. The unit is a row group."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from raytok.datasets.locations import InputFile
from raytok.datasets.readers.columnar import ColumnarReader, Start
from raytok.datasets.readers.reader import BATCH_BYTES, BYTES_PER_ROW
from raytok.datasets.readers.selection import Selection
from raytok.settings import MIB

# Parquet is read by rows, and a small page may stand for many large ones. So a read starts with
# one row, grows only as far as the rows so far were small, and is never of many.
_READ_BYTES = MIB
_MAX_READ_ROWS = 256


class ParquetReader(ColumnarReader):
    def schema(self, file: InputFile) -> pa.Schema:
        return pq.read_schema(file.open())

    def units(self, file: InputFile, selection: Selection) -> Iterator[tuple[int, int]]:
        metadata = pq.read_metadata(file.open())
        for group in map(metadata.row_group, range(metadata.num_row_groups)):
            sources = (".".join(path) for _, path in selection.sources)
            yield group.num_rows, sum(_column_bytes(group, column) for column in sources)

    def batches(self, file: InputFile, start: Start) -> Iterator[pa.RecordBatch]:
        source = pq.ParquetFile(
            file.open(), pre_buffer=False, buffer_size=4 * MIB, binary_type=pa.large_binary()
        )
        columns = [".".join(path) for path in start.selection.paths]
        for index in range(start.unit, source.num_row_groups):
            yield from _gathered(source, source.iter_batches(1, [index], columns, False))


def _gathered(source: pq.ParquetFile, reads: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    pending, nbytes = list[pa.RecordBatch](), 0
    for read in reads:
        size = read.get_total_buffer_size() + BYTES_PER_ROW * len(read)
        rows = min(len(read) * _READ_BYTES // size, 4 * len(read), _MAX_READ_ROWS)
        source.reader.set_batch_size(max(rows, 1))
        if pending and nbytes + size > BATCH_BYTES:
            yield _joined(pending)
            nbytes = 0
        pending.append(read)
        nbytes += size
    if pending:
        yield _joined(pending)


def _joined(reads: list[pa.RecordBatch]) -> pa.RecordBatch:
    """Empties the list."""
    batch = pa.concat_batches(reads) if len(reads) > 1 else reads[0]
    reads.clear()
    return batch


def _column_bytes(group: pq.RowGroupMetaData, column: str) -> int:
    leaves = map(group.column, range(group.num_columns))
    return sum(
        leaf.total_uncompressed_size
        for leaf in leaves
        if f"{leaf.path_in_schema}.".startswith(f"{column}.")
    )


PARQUET = ParquetReader()
