"""Lets a shard's next batch be read, and its last one be written, while one is being encoded.

Only a GPU worker does this, because its cores would otherwise wait for the card.
"""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")


def read_ahead(batches: Iterable[T]) -> Iterator[T]:
    """An error is raised where it would have been without this."""
    source = iter(batches)
    with ThreadPoolExecutor(1, "raytok-read") as thread:
        coming = thread.submit(next, source, None)
        while (batch := coming.result()) is not None:
            coming = thread.submit(next, source, None)
            yield batch


@contextmanager
def write_behind(write: Callable[..., None]) -> Iterator[Callable[..., None]]:
    """A call returns once the one before it has finished, and raises that one's error."""
    last: list[Future[None]] = []

    def submit(*arguments: Any) -> None:
        if last:
            last.pop().result()
        last.append(thread.submit(write, *arguments))

    with ThreadPoolExecutor(1, "raytok-write") as thread:
        yield submit
        if last:
            last.pop().result()
