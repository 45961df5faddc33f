"""The only place where a worker writes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from raytok.datasets.output.journal import Done
from raytok.datasets.output.store import Store
from raytok.errors import DatasetError

BAD_ROWS = "rejected.json"
"""The file beside a part's drafts that has its shard's bad rows."""

_MARKER = "open"


class Draft(NamedTuple):
    """What a task returns once it has written a part."""

    folder: str
    """Where its files are, inside the output folder."""
    entry: Done


@dataclass(frozen=True)
class Drafts:
    store: Store
    """The output folder."""
    name: str

    def open(self) -> None:
        (self.store / self.name).write(_MARKER, [])

    @contextmanager
    def attempt(self, task: str) -> Iterator[tuple[Path, str]]:
        """Gives a local folder to fill, and the name that it has in the store afterwards. Each
        attempt has its own, because a worker that was given up for lost may still be writing."""
        name = f"{self.name}/{task}.{os.urandom(6).hex()}"
        with self.store.writing():
            if (self.store / self.name).read(_MARKER) is None:
                raise DatasetError(
                    f"a worker on {os.uname().nodename} cannot see {self.store}; on a cluster, "
                    "the output must be in a bucket, or on a disk that every node shares"
                )
            with (self.store / name).filling() as folder:
                yield folder, name
