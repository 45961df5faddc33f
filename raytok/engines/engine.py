"""The interface that every engine has."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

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


@dataclass(frozen=True)
class Encoded:
    rows: Rows
    unfinished: Mapping[int, Sequence[int]] = field(default_factory=dict)
    """The rows whose ids must not be used, each with the ascending bytes that were in the way."""
    reasons: Collection[str] = ()


class Engine(Protocol):
    kind: str
    """One of `KINDS`."""
    name: str
    max_document_bytes: int
    """Longer documents should be divided first."""

    def encode(self, documents: Documents, options: Options) -> Encoded:
        """Raises `InputError` if the text is not UTF-8. Safe to call from several threads."""


def encode_in_runs(
    encode: Callable[[Documents, Options], Encoded],
    documents: Documents,
    options: Options,
    max_bytes: int,
) -> Encoded:
    """Bound what a library holds at once, by giving it `max_bytes` of documents at a time."""
    if documents.nbytes <= max_bytes:
        return encode(documents, options)
    documents.check_utf8()  # here, where an error can still give the caller's row number
    runs = {a: encode(documents.slice(a, b), options) for a, b in documents.runs(max_bytes)}
    return Encoded(
        Rows.concatenate([run.rows for run in runs.values()]),
        {a + row: places for a, run in runs.items() for row, places in run.unfinished.items()},
        {reason for run in runs.values() for reason in run.reasons},
    )
