"""Reads rows of JSON one at a time. This decides what is accepted; the scanner only agrees."""

import json
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from msgspec.json import decode

from raytok.datasets.options import JobOptions
from raytok.datasets.readers.columns import (
    MISSING,
    find_column,
    find_value,
    is_text,
    no_such_column,
)
from raytok.datasets.readers.lines import not_utf8
from raytok.datasets.readers.reader import Faults, Row
from raytok.errors import InputError
from raytok.training.forms import is_a_message
from raytok.training.kinds import Record


def parse_rows(
    lines: Iterable[tuple[int, bytes]], options: JobOptions, faults: Faults
) -> Iterator[Row]:
    """Of lines and their numbers."""
    sources, named, keep = options.sources, options.named_sources, options.keep
    only = options.column if options.is_corpus and not keep else None
    for number, line in lines:
        try:
            row = decode(line)
            if type(row) is dict and type(text := row.get(only)) is str:
                yield number, len(line), text, ()
                continue
        except (ValueError, RecursionError):
            if not line.strip():
                continue
            row = MISSING
        try:
            if row is MISSING:
                row = _parse_leniently(line, (*sources, *options.optional_sources, *keep), faults)
            value = _value(row, sources, named, options)
        except InputError as error:
            faults.reject(number, str(error), line)
        else:
            yield number, len(line), value, [find_value(name, row) for name in keep]


def _value(
    row: Any, sources: tuple[str, ...], named: Collection[str], options: JobOptions
) -> str | Record | None:
    if not isinstance(row, dict):
        raise InputError(f"holds {type(row).__name__}, not a JSON object")
    record = {name: value for name in sources if (value := find_value(name, row)) is not MISSING}
    for name in named if record else sources:  # a template may allow for a field that is absent
        if name not in record:
            raise InputError(no_such_column(name, row, options, "field"))
        if not isinstance(record[name], str | list | None) and not is_a_message(record[name]):
            raise InputError(f'"{name}" is {record[name]!r:.40}, not text')
    if options.takes_text and is_text(text := record[options.column], options):
        return text  # type: ignore[no-any-return]
    if len(row) > len(record):
        keys = {key.strip().casefold(): key for key in row}
        record |= {
            n: row[n if n in row else keys[n]] for n in options.optional_sources if n in keys
        }
    return record


def _parse_leniently(line: bytes, wanted: tuple[str, ...], faults: Faults) -> Any:
    """For what Python writes and is not JSON: lone surrogates, NaN, and a BOM after `cat`."""
    try:
        row = json.loads(line.decode("utf-8-sig"), strict=False)
    except UnicodeDecodeError as error:
        raise InputError(not_utf8(error)) from None
    except json.JSONDecodeError as error:
        raise InputError(f"not valid JSON: {error.msg} at column {error.colno}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"not valid JSON: {error}") from None
    if isinstance(row, dict):
        names = {*wanted, *(name.partition(".")[0] for name in wanted)}
        for key in {find_column(name, row) for name in names} - {None}:
            row[key] = json.loads(faults.mend(json.dumps(row[key], ensure_ascii=False)))
    return row
