"""What the text formats share: a file as UTF-8 bytes, however it is compressed and encoded."""

import codecs
import io
import json
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
from xopen import xopen

from raytok.datasets.locations import InputFile
from raytok.datasets.options import JobOptions
from raytok.datasets.readers.reader import TO_THE_END, Slice, parked_cursors
from raytok.options import option
from raytok.settings import MIB

_BLOCK_BYTES = MIB
_HEAD_BYTES = 64 * 1024


class TextStream:
    """Positions count the bytes after decompressing and transcoding."""

    def __init__(self, file: InputFile, options: JobOptions) -> None:
        self._size, raw = file.size, io.BufferedReader(file.open(), _HEAD_BYTES)
        # Zstandard may begin with a frame that is to be skipped, so there the name decides.
        is_zstandard = file.compression in ("zst", "zstd")
        self._stream: Any = xopen(raw, "rb", threads=0, format="zst" if is_zstandard else None)
        encoding = options.encoding or json.detect_encoding(self._stream.peek(4)[:4])  # type: ignore[attr-defined]
        if not codecs.lookup(encoding).name.startswith("utf-8"):
            self._stream = pa.transcoding_input_stream(
                pa.PythonFile(self._stream, "r"), encoding, "utf-8"
            )
        self.seekable = self._stream is raw
        head: bytes = self._stream.read(_HEAD_BYTES)
        self.head = self._unread = head.removeprefix(codecs.BOM_UTF8)
        self.position = len(head) - len(self.head)
        self.newline = b"\r" if b"\r" in self.head[:-1] and b"\n" not in self.head else b"\n"

    def read(self, stop: int, limit: int = _BLOCK_BYTES) -> bytes:
        """Some of the bytes before `stop`. None only at `stop` or at the end."""
        wanted = max(stop - self.position, 0)
        block = self._unread or self._stream.read(min(wanted, limit))
        block, self._unread = block[:wanted], block[wanted:]
        self.position += len(block)
        return block

    def read_all(self, stop: int = TO_THE_END) -> bytes:
        content = io.BytesIO()  # grows in place, and gives its bytes up without a copy
        content.writelines(iter(lambda: self.read(stop), b""))
        return content.getvalue()

    def skip_to(self, position: int) -> None:
        if self.seekable and position > self.position + len(self._unread):
            self._unread, self.position = b"", self._stream.seek(min(position, self._size))
        while self.read(position):
            pass

    def skip_lines(self, count: int) -> int:
        """Returns how many there were."""
        skipped = 0
        while skipped < count and (block := self.read(TO_THE_END, _HEAD_BYTES)):
            _, found, rest = block.partition(self.newline)
            self._unread = rest + self._unread
            self.position -= len(rest)
            skipped += bool(found)
        return skipped

    def lines(self, stop: int) -> Iterator[bytes]:
        """Without their `newline`. The CR of a CRLF is left on."""
        unfinished: list[bytes] = []
        while block := self.read(stop):
            *whole, rest = block.split(self.newline)
            if whole:
                whole[0], unfinished = b"".join([*unfinished, whole[0]]), []
                yield from whole
            unfinished.append(rest)
        if last := b"".join(unfinished):
            yield last


class LineReader:
    place_name = "line"

    def places_before(self, part: Slice, options: JobOptions) -> int:
        return sum(1 for _ in TextStream(part.file, options).lines(part.start)) if part.start else 0


def stays_unread(file: InputFile, options: JobOptions) -> bool:
    """Whether finding where its lines start would download much of it a second time."""
    is_seekable = not file.compression and not options.encoding
    return file.is_read_once and (not is_seekable or file.size <= options.shard_bytes)


def slices_at_lines(stream: TextStream, file: InputFile, options: JobOptions) -> list[Slice]:
    slices: list[Slice] = []
    start = 0
    stream.skip_lines(options.skip_rows)  # so that they are all in the first slice
    while True:
        stream.skip_to(start + options.shard_bytes - 1)
        stream.skip_lines(1)
        if stream.position == start:
            return slices
        slices.append(text_slice(stream, file, start, start := stream.position))


def text_slice(
    stream: TextStream, file: InputFile, start: int, stop: int, details: object = None
) -> Slice:
    return Slice(file, start, stop, stop - start, None if stream.seekable else 0, details)


def open_slice(part: Slice, options: JobOptions) -> tuple[TextStream, int]:
    """A stream at its first line that is not skipped, and the number of those that are."""
    stream = parked_cursors.take(part) or TextStream(part.file, options)
    stream.skip_to(part.start)
    return stream, stream.skip_lines(0 if part.start else options.skip_rows)


def read_lines(stream: TextStream, part: Slice) -> Iterator[bytes]:
    yield from stream.lines(part.stop)
    parked_cursors.park(part, stream)


def not_utf8(error: UnicodeDecodeError, in_lines: bool = True) -> str:
    """Only a file of lines can be read in another encoding."""
    advice = f"; pass the file's {option('encoding', ...)}" * in_lines
    return f"not valid UTF-8 at byte {error.start} ({error.reason}){advice}"
