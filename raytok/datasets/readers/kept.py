"""Gives each kept column one Arrow type for the whole job.

Values that fit no common type are kept as text: strings as they are, and the rest as JSON.
"""

import json
from typing import Any

import pyarrow as pa

from raytok.datasets.readers.columns import MISSING
from raytok.errors import DatasetError

_MIXED = pa.large_string()
_DOES_NOT_FIT = (pa.ArrowException, OverflowError, TypeError)


class WrongGuess(DatasetError):
    """A kept field does not fit the type that the first rows showed."""


def type_of(values: pa.Array | list[Any]) -> pa.DataType | None:
    """None if no row has the column."""
    if isinstance(values, pa.Array):
        return values.type
    if not (values := [value for value in values if value is not MISSING]):
        return None
    try:
        kind = pa.array(values).type
    except _DOES_NOT_FIT:
        return _MIXED
    flags_as_numbers = kind != pa.bool_() and any(isinstance(value, bool) for value in values)
    return _MIXED if flags_as_numbers or "struct<>" in str(kind) else kind


def unify(first: pa.DataType, second: pa.DataType) -> pa.DataType:
    try:
        schemas = [pa.schema([("column", kind)]) for kind in (first, second)]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except _DOES_NOT_FIT:
        return _MIXED


def check_guess(values: pa.Array | list[Any], field: pa.Field) -> None:
    if (kind := type_of(values)) is not None and unify(field.type, kind) != field.type:
        raise WrongGuess(f'the kept column "{field.name}" holds {kind} as well as {field.type}')


def as_type(values: Any, kind: pa.DataType) -> pa.Array:
    """Raises an `ArrowException` rather than lose a digit."""
    if isinstance(values, pa.Array):
        if kind != _MIXED or not pa.types.is_nested(values.type):
            return values.cast(kind)
        values = values.to_pylist()
    values = [None if value is MISSING else value for value in values]
    if kind == _MIXED:
        values = [
            v if v is None or isinstance(v, str) else json.dumps(v, ensure_ascii=False, default=str)
            for v in values
        ]
    return pa.array(values, kind)
