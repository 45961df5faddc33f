"""Downloads parts of files from the Hub, in few requests.

The Hub limits requests and not bytes. So a reader announces the stretch that it will read, which
then comes as one response. And for a large file the Hub is asked only where its storage has it,
because requests to the storage do not count.
"""

import io
import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from http import HTTPStatus
from tempfile import TemporaryFile
from threading import Lock
from typing import IO, Any, TypeVar
from urllib.parse import urljoin, urlsplit

from cachetools import LRUCache, TTLCache, cached
from huggingface_hub import constants
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
    http_backoff,
    http_stream_backoff,
)

from raytok.settings import MIB

logger = logging.getLogger("raytok")

WAITS_S = (1, 2, 4, 8, 16, 32, 64, 128, 256)
"""Together these outlast the five minutes in which the Hub counts requests."""
RETRIED_STATUSES = (408, 429, 500, 502, 503, 504)
MAX_GAP_BYTES = 4 * MIB
"""This many unwanted bytes are downloaded to save a request."""
LARGE_FILE_BYTES = 10 * MIB
"""The Hub redirects to its storage for every file of this size."""
MAX_FRUITLESS_RESPONSES = 3

_ADDRESS_LIFE_S = 600
_addresses: TTLCache[Any, str] = TTLCache(1024, _ADDRESS_LIFE_S)
_pieces: LRUCache[Any, bytes] = LRUCache(32 * MIB, getsizeof=len)

Result = TypeVar("Result")


class HubFile(io.RawIOBase):
    """A file at a URL that names its commit.

    A read that was not announced is a request of its own. Those are for a file's head or footer,
    which every slice needs, so their bytes are cached.
    """

    def __init__(self, url: str, size: int) -> None:
        self._url, self._size, self._position = url, size, 0
        self.expect(0, 0)

    def expect(self, start: int, stop: int) -> None:
        """Announces that these bytes will be read in order."""
        self._expected = range(start, min(stop, self._size))
        self._chunks: Iterator[bytes] | None = None
        self._chunk, self._chunk_start = memoryview(b""), 0

    def copy_of(self, spans: Iterable[tuple[int, int]]) -> IO[bytes]:
        """Returns a temporary file that has only these stretches, each at its place, for a reader
        that goes back and forth among them."""
        copy = TemporaryFile(prefix="raytok-")  # noqa: SIM115
        copy.truncate(self._size)
        for start, stop in _merged(spans):
            copy.seek(start)
            copy.writelines(_download(self._url, self._size, start, stop))
        return copy

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        stop = min(self._position + len(buffer), self._size)
        if stop <= self._position:
            return 0
        if self._position in self._expected:
            content = self._next_expected()[: len(buffer)]
        else:
            content = memoryview(_piece(self._url, self._size, self._position, stop))
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)

    def _next_expected(self) -> memoryview:
        """Returns some bytes from the position on, from the open response if that is near."""
        is_near = 0 <= self._position - self._chunk_start <= len(self._chunk) + MAX_GAP_BYTES
        if self._chunks is None or not is_near:
            self._chunks = _download(self._url, self._size, self._position, self._expected.stop)
            self._chunk, self._chunk_start = memoryview(b""), self._position
        while self._position >= self._chunk_start + len(self._chunk):
            self._chunk_start += len(self._chunk)
            self._chunk = memoryview(next(self._chunks))
        return self._chunk[self._position - self._chunk_start :]


def patiently(call: Callable[..., Result], *arguments: Any, **options: Any) -> Result:
    """Makes a call to the Hub, and repeats it while the Hub is busy or down."""
    for wait_s in WAITS_S:
        try:
            return call(*arguments, **options)
        except HfHubHTTPError as error:
            status = error.response.status_code
            if status not in RETRIED_STATUSES:
                raise
            asked_s = error.response.headers.get("Retry-After", "")
            if asked_s.isdigit():
                wait_s = min(int(asked_s), 2 * WAITS_S[-1])
            answer = f"{status} {HTTPStatus(status).phrase}"
            logger.warning(f"the Hub answered {answer}; trying again in {wait_s} s")
            time.sleep(wait_s)
    return call(*arguments, **options)


def _merged(spans: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for start, stop in sorted(spans):
        if merged and start - merged[-1][1] <= MAX_GAP_BYTES:
            merged[-1] = merged[-1][0], max(stop, merged[-1][1])
        else:
            merged.append((start, stop))
    return merged


@cached(_pieces, lock=Lock())
def _piece(url: str, size: int, start: int, stop: int) -> bytes:
    return b"".join(_download(url, size, start, stop))


def _download(url: str, size: int, start: int, stop: int) -> Iterator[bytes]:
    """Yields a stretch of a file. When a response breaks off, another carries on from there."""
    fruitless = 0
    while start < stop:
        cause: object = "the response ended early"
        with ExitStack() as stack:
            response = patiently(_request, stack, url, size, start, stop)
            try:
                for chunk in response.iter_bytes():
                    start, fruitless = start + len(chunk), 0
                    yield chunk
            except Exception as error:  # each version of the client has its own HTTP library
                cause = error
        fruitless += 1
        if fruitless > MAX_FRUITLESS_RESPONSES:
            raise OSError(f"the download keeps breaking off at byte {start:,}: {cause}")


def _request(stack: ExitStack, url: str, size: int, start: int, stop: int) -> Any:
    """Returns an open response with a stretch of a file, which `stack` is to close."""
    address = _address_of(url) if size >= LARGE_FILE_BYTES else url
    wanted = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
    for each in dict.fromkeys([address, url]):  # the storage's address may have expired
        is_the_hub = urlsplit(each)[:2] == urlsplit(url)[:2]
        headers = build_hf_headers(token=None if is_the_hub else False) | wanted
        response = stack.enter_context(http_stream_backoff("GET", each, **_settings(headers)))
        if response.is_success or response.status_code in RETRIED_STATUSES:
            break
    hf_raise_for_status(response)
    if response.status_code != HTTPStatus.PARTIAL_CONTENT and stop - start < size:
        raise OSError("the server sent all of the file, when it was asked for a part")
    return response


@cached(_addresses, lock=Lock())
def _address_of(url: str) -> str:
    """Asks the Hub where it redirects the requests for a file."""
    response = http_backoff("HEAD", url, follow_redirects=False, **_settings(build_hf_headers()))
    hf_raise_for_status(response)
    return urljoin(url, response.headers.get("Location", ""))


def _settings(headers: dict[str, str]) -> dict[str, Any]:
    """Leaves failed connections to the client to retry, and statuses to `patiently`."""
    timeout_s = constants.HF_HUB_DOWNLOAD_TIMEOUT
    return {"headers": headers, "timeout": timeout_s, "retry_on_status_codes": ()}
