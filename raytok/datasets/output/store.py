"""Where an output folder is: on a disk, or in a bucket. Names are relative to the folder."""

from __future__ import annotations

import contextlib
import os
import shutil
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO

import pyarrow as pa
from filelock import FileLock, Timeout
from pyarrow import fs

from raytok.datasets.locations import HUB, Location, cause_of, file_system, without_secrets
from raytok.errors import DatasetError

LOCK = "_lock"
REMOTE_THREADS = 16
"""Each request to a bucket mostly waits."""
MAX_COPY_BYTES = 5 * 10**9
"""S3 copies no larger object, so one is moved through this process."""
_UPLOAD_BLOCK_BYTES = 8 << 20


def store_at(location: Location) -> Store:
    given = os.fspath(location)
    if "://" not in given:
        return Disk(os.path.abspath(os.path.expanduser(given)))
    if given.startswith(HUB):
        raise DatasetError(f"{given}: the hub is only for the input files of encode and count")
    try:
        system, path = file_system(given)
    except (OSError, pa.ArrowException) as error:
        raise DatasetError(f"{without_secrets(given)}: {cause_of(error, given)}") from None
    if isinstance(system, fs.LocalFileSystem):
        return Disk(os.path.abspath(path))
    return Bucket(path.rstrip("/"), given, without_secrets(given).rstrip("/"))


class Store(ABC):
    """It can be sent to a worker."""

    is_remote: bool

    def __init__(self, path: str, url: str = "", shown: str = "") -> None:
        self.path, self._url, self._shown = path, url, shown or path

    def __str__(self) -> str:
        return self._shown

    def __truediv__(self, name: str) -> Store:
        return type(self)(f"{self.path}/{name}", self._url, f"{self}/{name}")

    @property
    def place(self) -> str:
        """It is the same for every way to name the folder."""
        return str(self) if self.is_remote else os.path.realpath(self.path)

    def sibling(self, suffix: str) -> Store:
        if "/" not in self.path.rstrip("/"):
            raise DatasetError(f"{self} can have no {suffix} beside it; choose a folder inside it")
        return type(self)(self.path + suffix, self._url, f"{self}{suffix}")

    @property
    def _system(self) -> fs.FileSystem:
        return file_system(self._url)[0]

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno else cause_of(error, self._url)
            raise DatasetError(f"cannot write to {self}: {cause}") from None

    def open(self, name: str) -> pa.NativeFile:
        return self._system.open_input_file(f"{self.path}/{name}")

    def read(self, name: str) -> bytes | None:
        with self._if_there(name), self.open(name) as file:
            return bytes(file.read())
        return None

    def check_access(self, name: str) -> None:
        """After a failure to read: raises unless the file itself is missing or at fault."""
        try:
            with self._if_there(name), self.open(name) as file:
                file.read(1)
        except OSError as error:
            raise DatasetError(f"cannot read {self}/{name}: {cause_of(error, self._url)}") from None

    @contextlib.contextmanager
    def _if_there(self, name: str = "") -> Iterator[None]:
        """For what is missing, GCS raises an error of no special class."""
        try:
            yield
        except FileNotFoundError:
            pass
        except OSError:
            if (
                self._system.get_file_info(f"{self.path}/{name}".rstrip("/")).type
                != fs.FileType.NotFound
            ):
                raise

    def sizes(self) -> dict[str, int | None]:
        """Returns the size of each thing that is directly inside. A folder has none."""
        listing = self._system.get_file_info(fs.FileSelector(self.path, allow_not_found=True))
        return {info.base_name: info.size for info in listing}

    def remove(self, name: str) -> None:
        with self._if_there(name):
            self._system.delete_file(f"{self.path}/{name}")

    @abstractmethod
    def remove_all(self) -> None: ...

    @abstractmethod
    def write(self, name: str, content: Iterable[bytes]) -> None:
        """The file is whole or absent, even after a crash."""

    @abstractmethod
    def move(self, name: str, new_name: str) -> None: ...

    @abstractmethod
    def make_durable(self, name: str) -> None: ...

    @abstractmethod
    def add_line(self, name: str, line: bytes) -> None: ...

    @abstractmethod
    def lines(self, name: str) -> list[bytes]:
        """Returns the lines that were added, in order. One may have been cut short."""

    @abstractmethod
    def filling(self) -> contextlib.AbstractContextManager[Path]:
        """Makes this folder, of the files that are put in a local one."""

    @abstractmethod
    def locked(self) -> contextlib.AbstractContextManager[None]: ...

    @abstractmethod
    def check_lock(self) -> None:
        """Raises unless this job still holds it."""


class Disk(Store):
    is_remote = False

    def remove_all(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    def write(self, name: str, content: Iterable[bytes]) -> None:
        path = Path(self.path, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as draft, draft.open("wb") as file:
            file.writelines(content)

    def move(self, name: str, new_name: str) -> None:
        os.replace(Path(self.path, name), Path(self.path, new_name))

    def make_durable(self, name: str) -> None:
        _sync(Path(self.path, name))

    def add_line(self, name: str, line: bytes) -> None:
        with Path(self.path, name).open("ab") as file:
            file.write(b"\n" + line)
            file.flush()
            os.fsync(file.fileno())

    def lines(self, name: str) -> list[bytes]:
        return (self.read(name) or b"").splitlines()

    @contextlib.contextmanager
    def filling(self) -> Iterator[Path]:
        path = Path(self.path)
        path.mkdir()
        yield path

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """The kernel lets go of the lock however the process ends."""
        Path(self.path).mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(Path(self.path, LOCK)).acquire(blocking=False)
        except Timeout:
            raise DatasetError(f"another job is writing to {self}") from None
        with lock:
            try:
                yield
            finally:
                self.remove(LOCK)

    def check_lock(self) -> None:
        """No one can take a lock on a disk away."""


class Bucket(Store):
    """An object appears only when it is whole, and cannot be added to."""

    is_remote = True

    def remove_all(self) -> None:
        with self._if_there():
            self._system.delete_dir(self.path)

    def write(self, name: str, content: Iterable[bytes]) -> None:
        with TemporaryDirectory() as folder:  # a stream that is dropped would publish what it had
            path = Path(folder, "content")
            with path.open("wb") as file:
                file.writelines(content)
            self._upload(path.open("rb"), name)

    def _upload(self, source: BinaryIO, name: str) -> None:
        """Most of a failure shows only on closing, and `fs.copy_files` drops that error."""
        with source, self._system.open_output_stream(f"{self.path}/{name}", None) as stream:
            shutil.copyfileobj(source, stream, _UPLOAD_BLOCK_BYTES)

    def move(self, name: str, new_name: str) -> None:
        try:
            self._system.move(f"{self.path}/{name}", f"{self.path}/{new_name}")
        except OSError:
            source = self.open(name)
            if source.size() <= MAX_COPY_BYTES:
                raise
            self._upload(source, new_name)
            self.remove(name)

    def make_durable(self, name: str) -> None:
        """An object is durable once it has been uploaded."""

    def add_line(self, name: str, line: bytes) -> None:
        self.write(f"{name}/{time.time_ns()}-{os.urandom(4).hex()}", [line])

    def lines(self, name: str) -> list[bytes]:
        with ThreadPoolExecutor(REMOTE_THREADS) as threads:
            folder = self / name
            return [line or b"" for line in threads.map(folder.read, sorted(folder.sizes()))]

    @contextlib.contextmanager
    def filling(self) -> Iterator[Path]:
        with TemporaryDirectory(prefix="raytok-") as folder:
            yield Path(folder)
            for path in Path(folder).iterdir():
                self._upload(path.open("rb"), path.name)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """A job that was killed cannot be told from one that runs, so the newest takes over."""
        self._token = os.urandom(16).hex().encode()
        self.write(LOCK, [self._token])
        try:
            yield
        finally:
            if self.read(LOCK) == self._token:
                self.remove(LOCK)

    def check_lock(self) -> None:
        if self.read(LOCK) != self._token:
            raise DatasetError(f"another job is writing to {self}, and has taken over")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a draft to write to. It takes the place of `path` only once it is whole."""
    draft = path.with_name(f".{path.name}.draft")
    try:
        yield draft
        _sync(draft)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    """Also frees its page cache, so a long job reuses the same memory and evicts no one's."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
        if hasattr(os, "posix_fadvise"):  # macOS lacks it
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
