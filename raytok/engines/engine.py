"""The interface that every engine has."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import NamedTuple, Protocol

from raytok.documents import Documents
from raytok.rows import Rows

KINDS = ("cuda", "cpu", "reference")
"""Fastest first."""


@dataclass(frozen=True)
class Options:
    before: tuple[int, ...] = ()
    """Ids to put before each document."""
    after: tuple[int, ...] = ()
    split_special_tokens: bool = False

    @property
    def unframed(self) -> "Options":
        return replace(self, before=(), after=())


class Encoded(NamedTuple):
    rows: Rows
    unfinished: Mapping[int, Sequence[int]] = MappingProxyType({})
    """The rows whose ids must not be used, each with the ascending bytes that were in the way."""
    reasons: Collection[str] = ()


class Engine(Protocol):
    kind: str
    """One of `KINDS`."""
    name: str
    max_document_bytes: int
    """Longer documents should be divided first."""
    max_call_bytes: int
    """And larger batches, to bound what a library holds at once."""

    def encode(self, documents: Documents, options: Options) -> Encoded:
        """Raises `InputError` if the text is not UTF-8. Safe to call from several threads."""
