"""Parquet. The unit is a row group."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from raytok.datasets.locations import InputFile
from raytok.datasets.readers.columnar import ColumnarReader, Start
from raytok.datasets.readers.selection import Selection
from raytok.settings import MIB

# Parquet is read by rows, and says only how large they are on average, and after dictionary
# coding at that. So a read aims well below a batch.
_READ_BYTES = MIB
_MAX_READ_ROWS = 2048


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
            group = source.metadata.row_group(index)
            nbytes = sum(_column_bytes(group, column) for column in columns)
            rows = min(max(group.num_rows * _READ_BYTES // max(nbytes, 1), 1), _MAX_READ_ROWS)
            yield from source.iter_batches(rows, [index], columns, use_threads=False)


def _column_bytes(group: pq.RowGroupMetaData, column: str) -> int:
    leaves = map(group.column, range(group.num_columns))
    return sum(
        leaf.total_uncompressed_size
        for leaf in leaves
        if f"{leaf.path_in_schema}.".startswith(f"{column}.")
    )


PARQUET = ParquetReader()
