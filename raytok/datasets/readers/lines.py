"""What the text formats share: a file as UTF-8 bytes, however it is compressed and encoded."""

import codecs
import io
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa
from xopen import xopen

from raytok.datasets.locations import InputFile
from raytok.datasets.options import JobOptions
from raytok.datasets.readers.reader import STREAM, TO_THE_END, Slice, Survey, parked_cursors
from raytok.datasets.readers.tape import Tape
from raytok.options import option
from raytok.settings import MIB

_BLOCK_BYTES = MIB
_HEAD_BYTES = 64 * 1024

Block = bytearray | memoryview


class Text:
    """Positions count the bytes after decompressing and transcoding."""

    def __init__(self, source: Any, position: int, newline: bytes, unread: bytes = b"") -> None:
        self._source, self.position, self.newline, self._unread = source, position, newline, unread

    def read(self, stop: int, limit: int = _BLOCK_BYTES) -> bytes:
        """Some of the bytes before `stop`. None only at `stop` or at the end.

        Where a block ends depends only on the position, so batches do not depend on the worker.
        """
        wanted = max(min(stop - self.position, limit - self.position % limit), 0)
        if len(self._unread) < wanted:
            self._unread += self._source.read(wanted - len(self._unread))
        block, self._unread = self._unread[:wanted], self._unread[wanted:]
        self.position += len(block)
        return block

    def read_all(self, stop: int = TO_THE_END) -> bytes:
        content = io.BytesIO()  # grows in place, and gives its bytes up without a copy
        content.writelines(iter(lambda: self.read(stop), b""))
        return content.getvalue()

    def skip_lines(self, count: int) -> int:
        """Returns how many there were."""
        skipped = 0
        while skipped < count and (block := self.read(TO_THE_END, _HEAD_BYTES)):
            line, found, rest = block.partition(self.newline)
            self._unread = rest + self._unread
            self.position -= len(rest)
            self.passed(line + found)
            skipped += bool(found)
        return skipped

    def passed(self, block: bytes) -> None:
        """Is told of what was skipped."""

    def blocks(self, stop: int) -> Iterator[Block]:
        """Of whole lines, each with its `newline`. Only one that spans two reads is copied."""
        line = bytearray()
        while block := self.read(stop):
            first, last = block.find(self.newline) + 1, block.rfind(self.newline) + 1
            line += block[: first or None]
            if first:
                yield line
                line = bytearray(block[last:])
                yield memoryview(block)[first:last]
        if line:
            line += self.newline
            yield line

    def lines(self, stop: int) -> Iterator[bytes]:
        """Without their `newline`. The CR of a CRLF is left on."""
        return (line for block in self.blocks(stop) for line in self.split(block))

    def split(self, block: Block) -> list[bytes]:
        if not isinstance(block, bytearray):
            return bytes(block).split(self.newline)[:-1]
        line = bytes(memoryview(block)[:-1])
        block.clear()  # it may be a giant
        return [line]


class TextStream(Text):
    """A file, from its start. If it `is_taped`, each slice that is cut from it holds its text."""

    def __init__(self, file: InputFile, options: JobOptions, is_taped: bool = False) -> None:
        self.file, self._raw = file, io.BufferedReader(file.open(), _HEAD_BYTES)
        # Zstandard may begin with a frame that is to be skipped, so there the name decides.
        is_zstandard = file.compression in ("zst", "zstd")
        source: Any = xopen(self._raw, "rb", threads=0, format="zst" if is_zstandard else None)
        encoding = options.encoding or json.detect_encoding(source.peek(4)[:4])
        if not codecs.lookup(encoding).name.startswith("utf-8"):
            source = pa.transcoding_input_stream(pa.PythonFile(source, "r"), encoding, "utf-8")
        self.seekable = source is self._raw and not is_taped
        head: bytes = source.read(_HEAD_BYTES)
        self.head = head.removeprefix(codecs.BOM_UTF8)
        newline = b"\r" if b"\r" in self.head[:-1] and b"\n" not in self.head else b"\n"
        super().__init__(source, len(head) - len(self.head), newline, self.head)
        self._start, self._tape = 0, Tape(self.position, newline) if is_taped else None

    @property
    def stored_bytes_left(self) -> int:
        return self.file.size - self._raw.tell()

    def passed(self, block: bytes) -> None:
        if self._tape:
            self._tape.write(block)

    def skip_to(self, position: int) -> None:
        if self.seekable and position > self.position + len(self._unread):
            self._unread, self.position = b"", self._source.seek(min(position, self.file.size))
        while block := self.read(position):
            self.passed(block)

    def cut(self, stop: int, details: object = None) -> Slice:
        """From the last cut. All of it has been `passed`."""
        start, tape, self._start = self._start, self._tape, stop
        self._tape = tape and Tape(stop, self.newline)
        origin = None if self.seekable or tape else 0
        return Slice(self.file, start, stop, stop - start, origin, details, tape)

    def slices_at_lines(self, options: JobOptions) -> Iterator[Slice]:
        self.skip_lines(options.skip_rows)  # so that they are all in the first slice
        while True:
            self.skip_to(self._start + options.shard_bytes - 1)
            self.skip_lines(1)
            if self.position == self._start:
                return
            yield self.cut(self.position)

    def slices_at_rows(
        self, rows: Iterable[list[bytes]], position: int, options: JobOptions, details: object
    ) -> Iterator[Slice]:
        """For rows that may have several lines, and begin at `position`."""
        for lines in rows:
            self.passed(row := self.newline.join([*lines, b""]))
            if (position := position + len(row)) - self._start >= options.shard_bytes:
                yield self.cut(position, details)
        if position > self._start:
            yield self.cut(position, details)


class LineReader(ABC):
    place_name = "line"

    @abstractmethod
    def slices(self, stream: TextStream, options: JobOptions) -> Iterator[Slice]:
        """Of about `shard_bytes`."""

    def can_seek(self, stream: TextStream, options: JobOptions) -> bool:
        """Whether `slices` reads only a little at each cut."""
        return stream.seekable

    def survey(self, file: InputFile, options: JobOptions, streams: bool) -> Survey:
        is_opaque = bool(file.compression or options.encoding)
        if file.is_read_once and (is_opaque or file.size <= options.shard_bytes):
            return Survey([Slice.unread(file, origin=STREAM if streams else None)])
        if not self.can_seek(stream := TextStream(file, options), options) and streams:
            return Survey([Slice.unread(file, origin=STREAM)])
        return Survey(list(self.slices(stream, options)))

    def places_before(self, part: Slice, options: JobOptions) -> int:
        return sum(1 for _ in TextStream(part.file, options).lines(part.start)) if part.start else 0


def open_slice(part: Slice, options: JobOptions) -> tuple[Text, int]:
    """Its text from the first line that is not skipped, and the number of those that are."""
    if tape := part.tape:
        text = Text(tape, tape.position, tape.newline)
    else:
        text = parked_cursors.take(part) or TextStream(part.file, options)
        text.skip_to(part.start)
    return text, text.skip_lines(0 if part.start else options.skip_rows)


def read_blocks(text: Text, part: Slice) -> Iterator[Block]:
    yield from text.blocks(part.stop)
    parked_cursors.park(part, text)


def read_lines(text: Text, part: Slice) -> Iterator[bytes]:
    return (line for block in read_blocks(text, part) for line in text.split(block))


def not_utf8(error: UnicodeDecodeError, in_lines: bool = True) -> str:
    """Only a file of lines can be read in another encoding."""
    advice = f"; pass the file's {option('encoding', ...)}" * in_lines
    return f"not valid UTF-8 at byte {error.start} ({error.reason}){advice}"
