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
    """Returns the type that holds all the values, or None if no row has the column."""
    if isinstance(values, pa.Array):
        return values.type
    present = [value for value in values if value is not MISSING]
    if not present:
        return None
    try:
        kind = pa.array(present).type
    except _DOES_NOT_FIT:
        return _MIXED
    return kind if _is_faithful(kind, present) else _MIXED


def _is_faithful(kind: pa.DataType, values: list[Any]) -> bool:
    """Tells whether PyArrow's choice would store the values as they are, at every depth. It takes
    `true` for 1.0 among numbers, and Parquet has no struct without fields."""
    if pa.types.is_struct(kind):
        objects = [value for value in values if value]
        return kind.num_fields > 0 and all(
            _is_faithful(field.type, [each.get(field.name) for each in objects]) for field in kind
        )
    if pa.types.is_list(kind):
        return _is_faithful(kind.value_type, [item for value in values if value for item in value])
    return kind == pa.bool_() or bool not in map(type, values)


def unify(first: pa.DataType, second: pa.DataType) -> pa.DataType:
    try:
        schemas = [pa.schema([("column", kind)]) for kind in (first, second)]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except _DOES_NOT_FIT:
        return _MIXED


def check_guess(values: pa.Array | list[Any], field: pa.Field) -> None:
    kind = type_of(values)
    if kind is not None and unify(field.type, kind) != field.type:
        raise WrongGuess(f'the kept column "{field.name}" holds {kind} as well as {field.type}')


def as_type(values: Any, kind: pa.DataType) -> pa.Array:
    """Converts a batch of a kept column. It raises an `ArrowException` rather than lose a digit."""
    if isinstance(values, pa.Array):
        if kind != _MIXED or not pa.types.is_nested(values.type):
            return values.cast(_as_stored(values.type)).cast(kind)
        values = values.to_pylist()
    values = [None if value is MISSING else value for value in values]
    return pa.array(list(map(_as_text, values)) if kind == _MIXED else values, kind)


def _as_stored(kind: pa.DataType) -> pa.DataType:
    """Returns the type without its extensions. PyArrow casts none to another, not even JSON in
    large strings to JSON in small ones."""
    if isinstance(kind, pa.BaseExtensionType):
        return kind.storage_type
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_as_stored(field.type)) for field in kind])
    if pa.types.is_map(kind):
        return pa.map_(kind.key_type, _as_stored(kind.item_type))
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return pa.large_list(_as_stored(kind.value_type))
    return kind


def _as_text(value: Any) -> str | None:
    if value is None or isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, default=str)
