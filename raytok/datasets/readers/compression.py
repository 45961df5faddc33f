"""Decompresses a file through all of its streams, and raises at any that is damaged.

Files that were joined with `cat`, or written by a parallel compressor, have many streams. Python's
`lzma` and `bz2` take padding, or a later stream that begins badly, for the end of the file. So xz
is left to python-xz, and bzip2 to PyArrow.
"""

import io
from typing import Any

import pyarrow as pa
from xopen import xopen

from raytok.datasets.locations import InputFile
from raytok.forks import importing

_XZ_MAGIC = b"\xfd7zXZ\0"
_BZIP2_MAGIC = b"BZh"


def decompressed(stored: io.BufferedReader, file: InputFile) -> Any:
    """Returns a buffered file of the content, which is `stored` itself if it is not compressed."""
    if file.compression and not file.size:
        raise EOFError("it has no bytes, and a compressed file always has some")
    start = stored.peek(len(_XZ_MAGIC))
    if start.startswith(_XZ_MAGIC):
        with importing:
            from xz import XZFile
        return io.BufferedReader(pa.PythonFile(XZFile(stored), "r"))
    if start.startswith(_BZIP2_MAGIC):
        return io.BufferedReader(pa.CompressedInputStream(stored, "bz2"))
    # Zstandard may begin with a frame that is to be skipped, so there the name decides.
    is_zstandard = file.compression in ("zst", "zstd")
    return xopen(stored, "rb", threads=0, format="zst" if is_zstandard else None)
