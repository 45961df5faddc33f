"""A shard's identity, and the record of the part that is made of it."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import xxhash
from msgspec import Struct
from msgspec.structs import replace

from raytok.settings import MIB

DROPPED_COUNTS = ("dropped_calls", "dropped_reasoning", "dropped_messages")
FILTERED_COUNTS = ("too_short", "too_long")
COUNTS = (
    *("documents", "tokens", "bytes", "nulls", "rejected", "surrogates", "literal_eods"),
    *("special_tokens", "truncated", "learned", "unlearned", "chats"),
    *DROPPED_COUNTS,
    *FILTERED_COUNTS,
)
FATES = ("documents", "nulls", "rejected", "unlearned", *FILTERED_COUNTS)
PACK_COUNTS = ("rows", "documents", "sequences", "tokens", "learned")

_DIGITS = 5


class ShardId(NamedTuple):
    """Says where a shard lies in the input. It is known before the shard is encoded, and it does
    not depend on how many shards there turn out to be. Ids and their names sort alike.

    >>> [ShardId(*each).name for each in [(7, 0), (7, 1), (8, 0), (100_000, 0)]]
    ['part-00007', 'part-00007x00001', 'part-00008', 'part-z100000']
    """

    number: int
    """Its place in the plan."""
    cut: int = 0
    """A stream has one place in the plan, and is cut into shards 0, 1, 2... while it is read."""

    @property
    def name(self) -> str:
        # A letter sorts after any extension in every locale, which punctuation does not.
        suffix = f"x{sortable(self.cut)}" if self.cut else ""
        return f"part-{sortable(self.number)}{suffix}"


def sortable(number: int) -> str:
    """Writes a number so that it sorts as text: each digit over five puts a `z` in front."""
    digits = f"{number:0{_DIGITS}}"
    return "z" * (len(digits) - _DIGITS) + digits


class File(Struct, frozen=True):
    name: str
    size: int
    xxh3_128: str

    @classmethod
    def at(cls, path: Path, known_checksum: str = "") -> "File":
        with path.open("rb", buffering=0) as file:
            return cls(path.name, path.stat().st_size, known_checksum or checksum(file))


class Record(Struct, frozen=True, kw_only=True):
    """Describes a finished part: which shard it was made of, its files and its counts."""

    id: ShardId
    name: str
    files: list[File]
    documents: int
    tokens: int
    bytes: int
    nulls: int
    rejected: int
    surrogates: int = 0
    literal_eods: int = 0
    special_tokens: int = 0
    truncated: int = 0
    learned: int = 0
    unlearned: int = 0
    chats: int = 0
    dropped_calls: int = 0
    dropped_reasoning: int = 0
    dropped_messages: int = 0
    too_short: int = 0
    too_long: int = 0
    rows: int = 0
    """Only a packed part has rows and sequences."""
    sequences: int = 0

    @classmethod
    def of(cls, shard: ShardId, files: list[File], counts: Mapping[str, int]) -> "Record":
        return cls(id=shard, name=shard.name, files=files, **{**dict.fromkeys(COUNTS, 0), **counts})

    @property
    def has_rows(self) -> bool:
        return bool(self.documents or self.nulls or self.rows)

    @property
    def rows_read(self) -> int:
        """Each row of the input is in one of these counts."""
        return sum(getattr(self, name) for name in FATES)

    def renamed(self, name: str) -> "Record":
        files = [replace(file, name=file.name.replace(self.name, name)) for file in self.files]
        return replace(self, name=name, files=files)


class End(Struct, frozen=True, tag="end"):
    """Says how many shards a stream turned out to have."""

    number: int
    cuts: int


def add_up(records: Iterable[Record], names: Iterable[str] = COUNTS) -> dict[str, int]:
    records = list(records)
    return {name: sum(getattr(record, name) for record in records) for name in names}


def digest(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def checksum(file: pa.NativeFile) -> str:
    found = xxhash.xxh3_128()
    while block := file.read(MIB):
        found.update(block)
    return found.hexdigest()
