"""JSON Lines, and a JSON array where it is small enough to read whole."""

import json
from collections.abc import Iterator
from typing import Any

import orjson
import pyarrow as pa

from raytok.datasets.inputs import InputFile
from raytok.datasets.kept import infer_type, unify
from raytok.datasets.options import JobOptions
from raytok.datasets.readers.lines import (
    LineReader,
    TextStream,
    not_utf8,
    read_lines,
    slices_at_lines,
    text_slice,
)
from raytok.datasets.readers.reader import (
    Batch,
    Faults,
    Slice,
    Survey,
    batches_of,
    find_column,
    no_such_column,
)
from raytok.errors import DatasetError
from raytok.settings import MIB

MAX_ARRAY_BYTES = 256 * MIB

ARRAY = "array"


class JsonlReader(LineReader):
    def survey(self, file: InputFile, options: JobOptions) -> Survey:
        stream = TextStream(file)
        if _is_one_value(stream.head):
            stream.skip_to(MAX_ARRAY_BYTES + 1)
            if stream.position > MAX_ARRAY_BYTES:
                raise DatasetError(
                    f"{file.name} is one JSON value of over {MAX_ARRAY_BYTES // MIB} MiB; "
                    "write it as JSON Lines, as with jq -c '.[]'"
                )
            slices = [text_slice(stream, file, 0, stream.position, ARRAY)]
        else:
            slices = slices_at_lines(file, options.shard_bytes)

        # Every part must have the same schema, so kept fields cost a first reading of the file.
        types = dict.fromkeys(options.keep, pa.null())
        for part in slices if options.keep else ():
            for batch in self.read(part, options, _Lenient()):
                types = {name: unify(types[name], infer_type(batch.kept[name])) for name in types}
        return Survey(slices, types)

    def read(self, part: Slice, options: JobOptions, faults: Faults) -> Iterator[Batch]:
        return batches_of(_rows(part, options, faults), options)


def _is_one_value(head: bytes) -> bool:
    """Whether the file is an array or an indented object, and not a value to a line."""
    first, _, rest = head.lstrip().partition(b"\n")
    if not first.startswith(b"["):
        return first.strip() == b"{"
    try:
        orjson.loads(first)
    except orjson.JSONDecodeError:
        return True
    return not rest.strip()


def _rows(part: Slice, options: JobOptions, faults: Faults) -> Iterator[tuple[int, int, Any, Any]]:
    number, column = 0, options.column
    for number, line in enumerate(_array_items(part) if part.details else read_lines(part), 1):
        try:
            record = orjson.loads(line)
        except orjson.JSONDecodeError:
            if not line.strip():
                continue
            try:
                record = _parse_leniently(line, options, faults)
            except UnicodeDecodeError as error:
                faults.reject(number, not_utf8(error), line)
                continue
            except (ValueError, RecursionError) as error:
                cause = (
                    f"{error.msg} at column {error.colno}"
                    if isinstance(error, json.JSONDecodeError)
                    else error
                )
                faults.reject(number, f"not valid JSON: {cause}", line)
                continue
        if not isinstance(record, dict):
            faults.reject(number, f"holds {type(record).__name__}, not a JSON object", line)
        elif (name := column if column in record else find_column(column, record)) is None:
            faults.reject(number, no_such_column(column, record, options, "field"), line)
        elif not (record[name] is None or isinstance(record[name], str | list)):
            faults.reject(number, f'"{name}" is {record[name]!r:.40}, not text', line)
        else:
            kept = [record.get(k if k in record else find_column(k, record)) for k in options.keep]
            yield number, len(line), record[name], kept
    faults.note_extent(number)


def _parse_leniently(line: bytes, options: JobOptions, faults: Faults) -> Any:
    """For what orjson refuses but Python writes: lone surrogates, NaN, a BOM after `cat`."""
    record = json.loads(line.decode("utf-8-sig"), strict=False)
    if isinstance(record, dict):
        for name in {find_column(wanted, record) for wanted in (options.column, *options.keep)}:
            if name is not None:
                record[name] = json.loads(faults.mend(json.dumps(record[name], ensure_ascii=False)))
    return record


def _array_items(part: Slice) -> Iterator[bytes]:
    """Each item as a line of its own."""
    try:
        value = json.loads(TextStream(part.file).read_all().decode())
    except (ValueError, RecursionError) as error:
        raise DatasetError(
            f"{part.file.name}: neither JSON Lines nor valid JSON: {error}"
        ) from None
    return (json.dumps(item).encode() for item in (value if isinstance(value, list) else [value]))


class _Lenient:
    """The survey wants only the types. Faults are reported when the rows are encoded."""

    def reject(self, place: int, cause: str, content: str | bytes) -> None:
        return None

    def mend(self, text: str) -> str:
        return text.encode(errors="replace").decode()

    def note_extent(self, places: int) -> None:
        return None
