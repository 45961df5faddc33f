"""JSON Lines, and a JSON array where it is small enough to read whole."""

import json
from collections.abc import Iterator
from typing import Any

import orjson
import pyarrow as pa
from msgspec.json import decode

from raytok.datasets.locations import InputFile
from raytok.datasets.options import JobOptions
from raytok.datasets.readers.columns import (
    MISSING,
    find_column,
    find_value,
    is_text,
    no_such_column,
)
from raytok.datasets.readers.kept import infer_type, unify
from raytok.datasets.readers.lines import (
    LineReader,
    TextStream,
    not_utf8,
    open_slice,
    read_lines,
    slices_at_lines,
    stays_unread,
    text_slice,
)
from raytok.datasets.readers.reader import TO_THE_END, Batch, Faults, Slice, Survey, batches_of
from raytok.errors import InputError
from raytok.settings import MIB
from raytok.training.forms import may_be_a_chat
from raytok.training.kinds import Record

MAX_ARRAY_BYTES = 256 * MIB

ARRAY = "array"


class JsonlReader(LineReader):
    def survey(self, file: InputFile, options: JobOptions) -> Survey:
        if stays_unread(file, options):
            slices = [Slice.unread(file)]
        elif _is_one_value((stream := TextStream(file, options)).head, options):
            stream.skip_to(MAX_ARRAY_BYTES + 1)
            _check_array_size(stream)
            slices = [text_slice(stream, file, 0, stream.position, ARRAY)]
        else:
            slices = slices_at_lines(stream, file, options)

        # Every part must have the same schema, so kept fields cost a first reading of the file.
        types: dict[str, pa.DataType] = {}
        for part in slices if options.keep else ():
            for batch in self.read(part, options, _Lenient()):
                for name, values in batch.kept.items():
                    if present := [value for value in values if value is not MISSING]:
                        types[name] = unify(types.get(name, pa.null()), infer_type(present))
        return Survey(slices, types)

    def read(self, part: Slice, options: JobOptions, faults: Faults) -> Iterator[Batch]:
        stream, skipped = open_slice(part, options)
        if part.details == ARRAY or (
            part.stop == TO_THE_END and _is_one_value(stream.head, options)
        ):
            return batches_of(_rows(_array_items(stream), 0, options, faults), options)
        return batches_of(_rows(read_lines(stream, part), skipped, options, faults), options)


def _is_one_value(head: bytes, options: JobOptions) -> bool:
    """Whether the file is an array or an indented object, and not a value to a line."""
    first, _, rest = head.split(b"\n", options.skip_rows)[-1].lstrip().partition(b"\n")
    if not first.startswith(b"["):
        return first.strip() == b"{"
    try:
        decode(first)
    except (ValueError, RecursionError):
        return True
    return not rest.strip()


def _rows(
    lines: Iterator[bytes], skipped: int, options: JobOptions, faults: Faults
) -> Iterator[tuple[int, int, Any, Any]]:
    number, sources = skipped, options.sources
    is_corpus, optional = options.is_corpus, options.optional_sources
    only = options.column if options.takes_text and not options.keep else None
    loads = orjson.loads if only and is_corpus else decode  # quicker, but it rounds long integers
    for number, line in enumerate(lines, skipped + 1):
        try:
            row = loads(line)
            if (
                type(row) is dict
                and type(text := row.get(only)) is str
                and (is_corpus or not may_be_a_chat(text))
            ):
                yield number, len(line), text, ()  # by far the most common
                continue
            row = row if loads is decode else decode(line)
        except (ValueError, RecursionError):
            if not line.strip():
                continue
            row = MISSING
        try:
            if row is MISSING:
                row = _parse_leniently(line, (*sources, *optional, *options.keep), faults)
            value = _value(row, sources, options)
        except InputError as error:
            faults.reject(number, str(error), line)
        else:
            yield number, len(line), value, [find_value(name, row) for name in options.keep]
    faults.note_extent(number)


def _value(row: Any, sources: tuple[str, ...], options: JobOptions) -> str | Record | None:
    if not isinstance(row, dict):
        raise InputError(f"holds {type(row).__name__}, not a JSON object")
    record = {name: value for name in sources if (value := find_value(name, row)) is not MISSING}
    if options.text_template is not None and record:  # it may allow for a field that is absent
        return record
    for name in sources:
        if name not in record:
            raise InputError(no_such_column(name, row, options, "field"))
        if not isinstance(record[name], str | list | None):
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


def _array_items(stream: TextStream) -> Iterator[bytes]:
    """Each item as a line of its own."""
    content = stream.read_all(MAX_ARRAY_BYTES + 1)
    _check_array_size(stream)
    try:
        value = json.loads(content.decode())
    except (ValueError, RecursionError) as error:
        raise InputError(f"neither JSON Lines nor valid JSON: {error}") from None
    return (json.dumps(item).encode() for item in (value if isinstance(value, list) else [value]))


def _check_array_size(stream: TextStream) -> None:
    if stream.position > MAX_ARRAY_BYTES:
        raise InputError(
            f"it is one JSON value of over {MAX_ARRAY_BYTES // MIB} MiB; "
            "write it as JSON Lines, as with jq -c '.[]'"
        )


class _Lenient:
    """The survey wants only the types. Faults are reported when the rows are encoded."""

    def reject(self, place: int, cause: str, content: str | bytes) -> None:
        return None

    def stop(self, place: int, cause: str) -> None:
        return None

    def mend(self, text: str) -> str:
        return text.encode(errors="replace").decode()

    def note_extent(self, places: int) -> None:
        return None


JSONL = JsonlReader()
