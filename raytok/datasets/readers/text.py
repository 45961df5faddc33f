"""Plain text: a document for each file, or for each line that is not empty."""

from collections.abc import Iterator
from typing import Any

from raytok.datasets.inputs import InputFile
from raytok.datasets.options import JobOptions
from raytok.datasets.readers.lines import LineReader, TextStream, read_lines, slices_at_lines
from raytok.datasets.readers.reader import Batch, Faults, Slice, Survey, batches_of
from raytok.errors import DatasetError


class TextReader(LineReader):
    def survey(self, file: InputFile, options: JobOptions) -> Survey:
        if options.keep:
            raise DatasetError(f"{file.name}: a text file has no columns to keep")
        if options.text_unit == "file":
            return Survey([Slice(file, 0, file.size, file.size)])
        return Survey(slices_at_lines(file, options.shard_bytes))

    def read(self, part: Slice, options: JobOptions, faults: Faults) -> Iterator[Batch]:
        if options.text_unit == "file":
            return iter([Batch([TextStream(part.file).read_all()], {}, [1])])
        return batches_of(_lines(part, faults), options)


def _lines(part: Slice, faults: Faults) -> Iterator[tuple[int, int, Any, tuple[()]]]:
    number = 0
    for number, line in enumerate(read_lines(part), 1):
        if text := line.removesuffix(b"\r"):
            yield number, len(text), text, ()
    faults.note_extent(number)
