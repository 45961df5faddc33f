"""Encodes one shard, from its input files to drafts of its output files. Runs on a worker."""

import json
import os
import time
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from raytok.data.rows import Rows
from raytok.datasets.checking import Checked, ShardReader
from raytok.datasets.options import JobOptions
from raytok.datasets.output.manifest import COUNTS, describe_file, writing
from raytok.datasets.overlap import read_ahead, write_behind
from raytok.datasets.plan import Shard
from raytok.datasets.readers.reader import BATCH_BYTES
from raytok.datasets.writers import WRITERS
from raytok.engines.options import EncodeOptions
from raytok.errors import DatasetError, EngineError
from raytok.frontend.core import Core

_SAMPLE_BYTES = BATCH_BYTES // 4


@dataclass(frozen=True)
class ShardContext:
    """What is the same for every shard of a job."""

    options: JobOptions
    kept: pa.Schema
    for_text: EncodeOptions
    for_chats: EncodeOptions
    drafts: Path


def encode_shard(core: Core, context: ShardContext, shard: Shard) -> dict[str, Any]:
    """Returns the shard's record for the manifest, and where its drafts are."""
    if not context.drafts.is_dir():
        raise DatasetError(
            f"a worker on {os.uname().nodename} cannot see {context.drafts.parents[1]}; "
            "on a cluster, the output folder must be on a disk that every node shares"
        )
    reader = ShardReader(shard, context.options, context.kept, core.spec)
    counts = Counter(dict.fromkeys(COUNTS, 0))
    with writing(context.drafts.parents[1]):
        # A folder for each attempt: a worker that was given up for lost may still be writing.
        folder = context.drafts / f"{shard.name}.{os.urandom(6).hex()}"
        folder.mkdir()
        writer = WRITERS[context.options.format](
            folder / shard.name, context.kept, core.reference.id_limit
        )
        try:
            # A CPU engine has only the core that would read and write.
            with (write_behind if core.gpu else nullcontext)(writer.write) as write:
                for checked in read_ahead(reader) if core.gpu else reader:
                    checked, rows = _encode_or_reject(core, context, checked, reader)
                    write(rows, checked.nulls, checked.kept)
                    counts.update(_count(checked, rows, context))
        finally:
            writer.close()
        if reader.rejected:
            reader.rejected.sort(key=lambda row: (row["slice"], row["place"]))
            (folder / "rejected.json").write_text(json.dumps(reader.rejected))
        files = list(map(describe_file, writer.paths))
    counts.update(rejected=len(reader.rejected), surrogates=reader.surrogates)
    record = {"name": shard.name, "files": files, **counts}
    return {"record": record, "drafts": str(folder), "extents": reader.extents}


def seconds_per_byte(core: Core, context: ShardContext, shard: Shard) -> float:
    """To read and encode a little of a shard, once as much has warmed the caches."""
    reader = ShardReader(shard, context.options, context.kept, core.spec)
    rates, nbytes, started = [], 0, time.perf_counter()
    for checked in reader.as_read():
        _encode_or_reject(core, context, checked, reader)
        nbytes += checked.weight
        if nbytes >= _SAMPLE_BYTES:
            now = time.perf_counter()
            rates.append((now - started) / nbytes)
            nbytes, started = 0, now
        if len(rates) == 2:
            break
    return min(rates, default=(time.perf_counter() - started) / max(nbytes, 1))


def _encode_or_reject(
    core: Core, context: ShardContext, checked: Checked, reader: ShardReader
) -> tuple[Checked, Rows]:
    try:
        return checked, _encode(core, context, checked)
    except EngineError:  # even the reference fails on some text, such as 10 MB of spaces
        results = {}
        for row, (index, place) in enumerate(checked.places.tolist()):
            try:
                results[row] = _encode(core, context, checked.take([row]))
            except EngineError as error:
                reader.reject(place, str(error), checked.documents.row(row).tobytes(), index)
        return checked.take(list(results)), Rows.concatenate(list(results.values()))


def _encode(core: Core, context: ShardContext, checked: Checked) -> Rows:
    if not checked.nulls.any() and not checked.chats.any():
        return core.encode_documents(checked.documents, context.for_text)
    rows = Rows.empty(len(checked.documents))
    plain = ~checked.nulls & ~checked.chats
    for chosen, options in (plain, context.for_text), (checked.chats, context.for_chats):
        indices = np.flatnonzero(chosen).tolist()
        rows = rows.replace(
            indices, core.encode_documents(checked.documents.take(indices), options)
        )
    return rows


def _count(checked: Checked, rows: Rows, context: ShardContext) -> dict[str, int]:
    nulls, literal_eods = int(checked.nulls.sum()), 0
    # A chat template may end turns with it.
    if context.options.append_eod is not None and not checked.chats.any():
        frame = context.for_text.before + context.for_text.after
        added = frame.count(eod := frame[-1]) * (len(rows) - nulls)
        literal_eods = int(np.count_nonzero(rows.ids == eod)) - added
    return {
        "documents": len(rows) - nulls,
        "tokens": len(rows.ids),
        "bytes": checked.documents.nbytes,
        "nulls": nulls,
        "literal_eods": literal_eods,
    }
