"""Gives Arrow batches their ids, for `encode_dataset`. This half runs on a worker."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import fs

from raytok.data.documents import Documents, as_binary
from raytok.datasets.writers import IDS_FIELD
from raytok.engines.options import EncodeOptions
from raytok.errors import InputError
from raytok.frontend.core import Core
from raytok.settings import MIB

FRAGMENT_BYTES = 8 * MIB
"""Row groups are gathered up to this."""
MAX_FRAGMENT_BYTES = 128 * MIB
"""A larger row group, or file of another format, is streamed through the caller instead."""


@dataclass(frozen=True)
class Fragment:
    """Part of a `pyarrow.dataset`."""

    source: Any
    schema: pa.Schema
    nbytes: int
    version: object

    def batches(self) -> Iterator[pa.RecordBatch]:
        options = {"batch_size": 4096, "batch_readahead": 1, "use_threads": False}
        yield from self.source.to_batches(self.schema, **options)


def fragments_of(dataset: Any) -> Iterator[Fragment] | None:
    """None unless it is a dataset of files that another process can open."""
    system = getattr(dataset, "filesystem", None)
    try:
        files = dataset.get_fragments()
    except ValueError:  # it has a filter
        return None
    if system is None or isinstance(system, fs.PyFileSystem):
        return None
    return (fragment for file in files for fragment in _divide(file, dataset.schema))


def _divide(file: Any, schema: pa.Schema) -> Iterator[Fragment]:
    version = size, _ = _version(file)
    if not hasattr(file, "row_groups"):
        yield Fragment(file, schema, size, version)
        return
    run, nbytes = [], 0
    for group in (groups := file.row_groups):
        run.append(group.id)
        nbytes += group.total_byte_size
        if nbytes >= FRAGMENT_BYTES or group is groups[-1]:
            yield Fragment(file.subset(row_group_ids=run), schema, nbytes, version)
            run, nbytes = [], 0


def _version(file: Any) -> tuple[int, int]:
    info = file.filesystem.get_file_info(file.path)
    return info.size, info.mtime_ns


def encode_fragment(
    core: Core, fragment: Fragment, column: str, options: EncodeOptions
) -> list[pa.RecordBatch] | None:
    """None if this node does not have the caller's file."""
    try:
        if _version(fragment.source) != fragment.version:
            return None
        # Copies, because a slice is sent with all that it was cut from.
        batches = (pa.concat_batches([batch]) for batch in fragment.batches())
        return [add_ids(core, batch, column, options) for batch in batches]
    except (OSError, InputError):  # the caller will meet it too, and knows the row's number
        return None


def add_ids(
    core: Core, batch: pa.RecordBatch, column: str, options: EncodeOptions
) -> pa.RecordBatch:
    text = as_binary(batch[column])
    ids = core.encode_documents(Documents.of(text.fill_null(b"")), options).to_arrow()
    return with_ids(batch, column, ids)


def with_ids(batch: pa.RecordBatch, column: str, ids: pa.Array) -> pa.RecordBatch:
    """Null text gets null ids."""
    if (text := batch[column]).null_count or pa.types.is_dictionary(text.type):
        nulls = as_binary(text).is_null().to_numpy(zero_copy_only=False)
        ids = ids.take(pa.array(np.arange(len(ids)), mask=nulls))
    return batch.append_column(IDS_FIELD, ids)
