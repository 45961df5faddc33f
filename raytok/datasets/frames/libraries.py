"""Takes Arrow data out of whatever holds it, and puts the ids back in."""

import json
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from raytok.data.rows import Side
from raytok.datasets.frames.batches import fragments_of
from raytok.datasets.frames.tables import TableEncoder
from raytok.datasets.options import JobOptions
from raytok.datasets.readers.columns import find_column
from raytok.errors import InputError
from raytok.loading.reference import Reference
from raytok.loading.spec import Spec
from raytok.training.options import ExampleOptions
from raytok.training.recipe import Recipe


def recipe_for(
    spec: Spec, reference: Reference, column: str, side: Side, options: dict[str, object]
) -> Recipe[JobOptions]:
    """Data in memory takes the options about a row's ids, and none about files."""
    checked = ExampleOptions.of(options | {"column": column})
    return Recipe.of(spec, reference, JobOptions.of(vars(checked)), side)


def encode_dataset(
    data: Any, encoder: TableEncoder, in_ray_task: Callable[[pa.Table], pa.Table]
) -> Any:
    """`in_ray_task` does what `encoder.table` does, but can be pickled."""

    def is_a(module: str, name: str) -> bool:
        """Checks the data's class without importing a library that the caller is not using."""
        return isinstance(data, getattr(sys.modules.get(module), name, ()))

    names = [field.name for field in encoder.recipe.fields]
    if isinstance(data, pa.Table | pa.RecordBatch):
        return encoder.table(pa.table(data))
    if is_a("ray.data", "Dataset"):
        return data.map_batches(in_ray_task, batch_format="pyarrow", batch_size=None)
    if is_a("datasets", "DatasetDict"):
        return type(data)({k: encode_dataset(v, encoder, in_ray_task) for k, v in data.items()})
    if is_a("datasets", "Dataset"):
        sources = data.select_columns(encoder.sources(data.data.schema))
        table = encoder.table(sources.with_format("arrow")[:])
        for name in names:
            data = data.add_column(name, table[name])
        return data
    if is_a("polars", "DataFrame"):
        ids = encoder.table(data.to_arrow()).select(names)
        return data.hstack(sys.modules["polars"].from_arrow(ids))
    if is_a("pandas", "DataFrame"):
        table = encoder.table(_from_pandas(data, encoder))
        return data.assign(**{name: table[name].to_pandas().array for name in names})
    if is_a("pyarrow.dataset", "Dataset"):
        if fragments := fragments_of(data):
            schema = encoder.schema(data.schema)
            return pa.RecordBatchReader.from_batches(schema, encoder.fragments(fragments))
        data = data.scanner(batch_size=4096, batch_readahead=1, fragment_readahead=1).to_reader()
    if isinstance(data, pa.RecordBatchReader):
        return pa.RecordBatchReader.from_batches(encoder.schema(data.schema), encoder.batches(data))
    raise InputError(
        "expected a pyarrow Table, RecordBatchReader or Dataset, a pandas or Polars DataFrame, or "
        f"a Hugging Face or Ray Data Dataset; got {type(data).__name__}"
    )


def _from_pandas(frame: Any, encoder: TableEncoder) -> pa.Table:
    """Columns that are not read are left null, since Arrow may have no type for them."""
    names = list(map(str, frame.columns))
    wanted = [*encoder.recipe.options.sources, *encoder.recipe.options.optional_sources]
    read = {find_column(each, names) for name in wanted for each in (name, name.partition(".")[0])}
    columns = [
        _column(frame.iloc[:, index], name) if name in read else pa.nulls(len(frame))
        for index, name in enumerate(names)
    ]
    return pa.table(columns, names)


def _column(series: Any, name: str) -> pa.Array:
    try:
        # One struct type for all the messages would change their keys' order, and their numbers.
        if series.dtype == object and any(
            isinstance(each, list | dict | np.ndarray) for each in series
        ):
            rows = zip(series, series.isna(), strict=True)
            texts = [
                None if is_null else json.dumps(row, default=np.ndarray.tolist)
                for row, is_null in rows
            ]
            return pa.array(texts, pa.json_(pa.large_string()))
        return pa.array(series)
    except (pa.ArrowException, TypeError, UnicodeError) as error:
        raise InputError(f'column "{name}" holds something that is not text: {error}') from None
