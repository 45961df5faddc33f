"""What the text formats share: a file as UTF-8 bytes, however it is compressed and encoded."""

import codecs
import io
import sys
from collections.abc import Iterator

import pyarrow as pa

from raytok.datasets.inputs import InputFile
from raytok.datasets.readers.reader import Slice, parked_cursors
from raytok.settings import MIB

TO_THE_END = sys.maxsize

_BLOCK_BYTES = MIB
_HEAD_BYTES = 64 * 1024
_CODECS_BY_MAGIC = {
    b"\x1f\x8b": "gzip",
    **dict.fromkeys([b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18"], "zstd"),
    **{b"BZh%d1AY&SY" % level: "bz2" for level in range(1, 10)},
}
_ENCODINGS_BY_MARK = {
    **dict.fromkeys([codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE], "utf-32"),
    **dict.fromkeys([codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE], "utf-16"),
}


class TextStream:
    """Positions count the bytes after decompressing and transcoding."""

    def __init__(self, file: InputFile) -> None:
        self._size = file.size
        self._stream = file.open()
        codec = _by_prefix(_CODECS_BY_MAGIC, self._stream.read(10))
        self._stream.seek(0)
        self._stream = pa.input_stream(self._stream, codec)
        self.head: bytes = self._stream.read(_HEAD_BYTES)
        encoding = _by_prefix(_ENCODINGS_BY_MARK, self.head) or _unmarked_utf16(self.head)
        if encoding:
            decompressed = pa.input_stream(file.open(), codec)
            self._stream = pa.transcoding_input_stream(decompressed, encoding, "utf-8")
            self.head = self._stream.read(_HEAD_BYTES)
        self.seekable = not codec and not encoding
        self._unread = self.head.removeprefix(codecs.BOM_UTF8)
        self.position = len(self.head) - len(self._unread)
        self.head = self._unread
        self.newline = b"\r" if b"\r" in self.head[:-1] and b"\n" not in self.head else b"\n"

    def read(self, stop: int, limit: int = _BLOCK_BYTES) -> bytes:
        """Some of the bytes before `stop`. None only at `stop` or at the end."""
        wanted = max(stop - self.position, 0)
        block = self._unread or self._stream.read(min(wanted, limit))
        block, self._unread = block[:wanted], block[wanted:]
        self.position += len(block)
        return block

    def read_all(self) -> bytes:
        content = io.BytesIO()  # grows in place, and gives its bytes up without a copy
        content.writelines(iter(lambda: self.read(TO_THE_END), b""))
        return content.getvalue()

    def skip_to(self, position: int) -> None:
        if self.seekable and position > self.position + len(self._unread):
            self._unread, self.position = b"", self._stream.seek(min(position, self._size))
        while self.read(position):
            pass

    def skip_line(self) -> None:
        while block := self.read(TO_THE_END, _HEAD_BYTES):
            _, found, self._unread = block.partition(self.newline)
            self.position -= len(self._unread)
            if found:
                return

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

    def places_before(self, part: Slice) -> int:
        return sum(1 for _ in TextStream(part.file).lines(part.start))


def slices_at_lines(file: InputFile, shard_bytes: int) -> list[Slice]:
    stream, start = TextStream(file), 0
    slices: list[Slice] = []
    while True:
        stream.skip_to(start + shard_bytes - 1)
        stream.skip_line()
        if stream.position == start:
            return slices
        slices.append(text_slice(stream, file, start, start := stream.position))


def text_slice(
    stream: TextStream, file: InputFile, start: int, stop: int, details: object = None
) -> Slice:
    return Slice(file, start, stop, stop - start, None if stream.seekable else 0, details)


def read_lines(part: Slice) -> Iterator[bytes]:
    stream = parked_cursors.take(part) or TextStream(part.file)
    stream.skip_to(part.start)
    yield from stream.lines(part.stop)
    parked_cursors.park(part, stream)


def not_utf8(error: UnicodeDecodeError) -> str:
    return f"not valid UTF-8 at byte {error.start} ({error.reason}); convert the file to UTF-8"


def _by_prefix(table: dict[bytes, str], head: bytes) -> str | None:
    return next((name for prefix, name in table.items() if head.startswith(prefix)), None)


def _unmarked_utf16(head: bytes) -> str | None:
    """In UTF-16, every other byte of mostly ASCII text is zero."""
    for encoding, high, low in (
        ("utf-16-le", head[1::2], head[::2]),
        ("utf-16-be", head[::2], head[1::2]),
    ):
        if len(head) >= 4 and high.count(0) > len(high) / 2 and low.count(0) < len(low) / 16:
            return encoding
    return None
