"""One writer for each output format. A new format is a new class and a line in the table."""

from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from raytok.data.rows import Rows
from raytok.datasets.options import IDS_COLUMN
from raytok.datasets.writers.megatron import MegatronWriter

IDS_FIELD = pa.field(IDS_COLUMN, pa.large_list(pa.int32()))


class Writer(Protocol):
    paths: list[Path]
    """In the order in which they should appear."""

    def write(self, rows: Rows, nulls: NDArray[np.bool_], kept: list[pa.Array]) -> None:
        """A row that is null has no ids."""

    def close(self) -> None: ...


class _TableWriter:
    def __init__(
        self, path: Path, kept: pa.Schema, open_file: Callable[[Path, pa.Schema], pq.ParquetWriter]
    ) -> None:
        self.paths = [path]
        self._schema = kept.append(IDS_FIELD)
        self._file = open_file(path, self._schema)

    def write(self, rows: Rows, nulls: NDArray[np.bool_], kept: list[pa.Array]) -> None:
        self._file.write_batch(pa.record_batch([*kept, rows.to_arrow(nulls)], schema=self._schema))

    def close(self) -> None:
        self._file.close()


def _open_parquet(path: Path, schema: pa.Schema) -> pq.ParquetWriter:
    # Writing costs about as much as encoding, and this is the cheapest way that compresses.
    return pq.ParquetWriter(
        path, schema, compression="zstd", compression_level=1, use_dictionary=False,
        write_statistics=schema.names[:-1],
    )  # fmt: skip


def _parquet(stem: Path, kept: pa.Schema, id_limit: int) -> Writer:
    return _TableWriter(stem.with_suffix(".parquet"), kept, _open_parquet)


def _arrow(stem: Path, kept: pa.Schema, id_limit: int) -> Writer:
    return _TableWriter(stem.with_suffix(".arrow"), kept, pa.ipc.new_file)


def _megatron(stem: Path, kept: pa.Schema, id_limit: int) -> Writer:
    return MegatronWriter(stem, id_limit)


WRITERS = {"parquet": _parquet, "arrow": _arrow, "megatron": _megatron}
