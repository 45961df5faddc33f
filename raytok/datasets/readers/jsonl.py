"""JSON Lines, objects that each take several lines, and an array that is small enough to hold."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace

import pyarrow as pa
from msgspec.json import decode

from raytok.datasets.locations import InputFile
from raytok.datasets.options import JobOptions
from raytok.datasets.readers.json_rows import parse_rows
from raytok.datasets.readers.kept import type_of, unify
from raytok.datasets.readers.lines import (
    LineReader,
    Text,
    TextStream,
    open_slice,
    read_blocks,
    read_lines,
)
from raytok.datasets.readers.reader import TO_THE_END, Batch, Faults, Slice, Survey, batches_of
from raytok.errors import InputError
from raytok.settings import MIB

try:
    from raytok.datasets.readers.json_scanner import scan
except ImportError:  # the extension was not built
    scan = None  # type: ignore[assignment]

MAX_ARRAY_BYTES = 256 * MIB
SAMPLE_BYTES = 256 * 1024

ARRAY, OBJECTS = "array", "objects"
"""A slice's details. Those of JSON Lines are None."""


class JsonlReader(LineReader):
    def can_seek(self, stream: TextStream, options: JobOptions) -> bool:
        return stream.seekable and _layout(stream, options) is None

    def slices(self, stream: TextStream, options: JobOptions) -> Iterator[Slice]:
        if (layout := _layout(stream, options)) == ARRAY:
            stream.skip_to(MAX_ARRAY_BYTES + 1)
            _check_array_size(stream)
            return iter([stream.cut(stream.position, ARRAY)])
        if layout is None:
            return stream.slices_at_lines(options)
        stream.skip_lines(options.skip_rows)
        rows = _objects(stream.lines(TO_THE_END))
        return stream.slices_at_rows(rows, stream.position, options, OBJECTS)

    def survey(self, file: InputFile, options: JobOptions, streams: bool) -> Survey:
        """Every part must have the same schema. With `streams`, `sample` guesses it instead."""
        found = super().survey(file, options, streams)
        return found if streams else replace(found, kept_types=self._types(found.slices, options))

    def sample(self, file: InputFile, options: JobOptions) -> dict[str, pa.DataType]:
        """The types of the kept fields in its first rows."""
        layout = _layout(TextStream(file, options), options)
        return self._types([Slice(file, 0, SAMPLE_BYTES, 0, None, layout)], options)

    def _types(self, slices: list[Slice], options: JobOptions) -> dict[str, pa.DataType]:
        types: dict[str, pa.DataType] = {}
        for part in slices if options.keep else ():
            for batch in self.read(part, options, _Lenient()):
                for name, values in batch.kept.items():
                    if (kind := type_of(values)) is not None:
                        types[name] = unify(types.get(name, pa.null()), kind)
        return types

    def read(self, part: Slice, options: JobOptions, faults: Faults) -> Iterator[Batch]:
        text, skipped = open_slice(part, options)
        is_unsurveyed = part.stop == TO_THE_END and isinstance(text, TextStream)
        layout = _layout(text, options) if is_unsurveyed else part.details  # type: ignore[arg-type]
        if layout is None and scan is not None and options.takes_text and text.newline == b"\n":
            return scan(text, read_blocks(text, part), skipped, options, faults)
        lines = _array_items(text) if layout == ARRAY else read_lines(text, part)
        rows = _objects(lines) if layout == OBJECTS else ([line] for line in lines)
        numbered = _numbered(rows, 0 if layout == ARRAY else skipped, faults)
        return batches_of(parse_rows(numbered, options, faults), options)


def _layout(stream: TextStream, options: JobOptions) -> str | None:
    lines = stream.head.split(stream.newline)[options.skip_rows :]
    first, *rest = [bare for line in lines if (bare := line.strip())] or [b""]
    if first.startswith(b"["):
        return None if rest and _is_json(first) else ARRAY
    spread = (b"".join(row) for row in _objects([first, *rest]) if len(row) > 1)
    return OBJECTS if first == b"{" or any(map(_is_json, spread)) else None


def _is_json(text: bytes) -> bool:
    try:
        decode(text)
    except (ValueError, RecursionError):
        return False
    return True


def _objects(lines: Iterable[bytes]) -> Iterator[list[bytes]]:
    """The lines of each. Inside a value, a `}` is never followed by a `{` without a comma."""
    row: list[bytes] = []
    last = b""
    for line in lines:
        if (bare := line.strip())[:1] == b"{" and last == b"}":
            yield row
            row = []
        row.append(line)
        last = bare[-1:] or last
    if row:
        yield row


def _numbered(
    rows: Iterable[list[bytes]], number: int, faults: Faults
) -> Iterator[tuple[int, bytes]]:
    for lines in rows:
        yield number + 1, b"\n".join(lines)
        number += len(lines)
    faults.note_extent(number)


def _array_items(stream: Text) -> Iterator[bytes]:
    """Each item as a line of its own."""
    content = stream.read_all(MAX_ARRAY_BYTES + 1)
    _check_array_size(stream)
    try:
        value = json.loads(content.decode())
    except (ValueError, RecursionError) as error:
        raise InputError(f"neither JSON Lines nor valid JSON: {error}") from None
    return (json.dumps(item).encode() for item in (value if isinstance(value, list) else [value]))


def _check_array_size(stream: Text) -> None:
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
