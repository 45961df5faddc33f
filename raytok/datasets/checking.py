"""Reads a shard as batches of checked documents, and accounts for every row that is not one."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raytok.data.documents import Documents, as_binary, holds_text
from raytok.data.rows import offsets_of
from raytok.datasets.kept import as_type
from raytok.datasets.options import JobOptions
from raytok.datasets.plan import Shard, reading
from raytok.datasets.readers import READERS
from raytok.datasets.readers.jsonl import ARRAY
from raytok.datasets.readers.lines import not_utf8
from raytok.datasets.readers.reader import BATCH_BYTES, BYTES_PER_ROW, Batch, Slice
from raytok.errors import DatasetError, InputError
from raytok.frontend.chat import render
from raytok.frontend.request import Chat
from raytok.loading.spec import Spec

_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Checked:
    """Rows that can be encoded. Every field has an entry for each."""

    documents: Documents
    nulls: NDArray[np.bool_]
    """These have an empty document."""
    chats: NDArray[np.bool_]
    """These were rendered by a template, which has put the special tokens in."""
    kept: list[pa.Array]
    places: NDArray[np.int64]
    """The index of the slice in its shard, and the place in that slice."""

    @property
    def weight(self) -> int:
        """Its text, and what its rows count for besides."""
        return self.documents.nbytes + BYTES_PER_ROW * len(self.documents)

    @staticmethod
    def concatenate(batches: Sequence[Checked]) -> Checked:
        return Checked(
            Documents.concatenate([batch.documents for batch in batches]),
            np.concatenate([batch.nulls for batch in batches]),
            np.concatenate([batch.chats for batch in batches]),
            [pa.concat_arrays(parts) for parts in zip(*(b.kept for b in batches), strict=True)],
            np.concatenate([batch.places for batch in batches]),
        )

    def take(self, rows: list[int]) -> Checked:
        kept = [column.take(pa.array(rows, pa.int64())) for column in self.kept]
        return Checked(
            self.documents.take(rows), self.nulls[rows], self.chats[rows], kept, self.places[rows]
        )


class ShardReader:
    """Is also the `Faults` of the readers that it calls."""

    def __init__(self, shard: Shard, options: JobOptions, kept: pa.Schema, spec: Spec) -> None:
        self._shard, self._options, self._kept, self._spec = shard, options, kept, spec
        self._index = 0
        self.rejected: list[dict[str, Any]] = []
        self.extents = [0] * len(shard.slices)
        self.surrogates = 0

    def __iter__(self) -> Iterator[Checked]:
        pending: list[Checked] = []
        nbytes = 0
        for checked in self.as_read():
            size = checked.weight + sum(column.nbytes for column in checked.kept)
            if pending and nbytes + size > BATCH_BYTES:
                yield Checked.concatenate(pending)
                pending, nbytes = [], 0
            pending.append(checked)
            nbytes += size
        if pending:
            yield Checked.concatenate(pending)

    def as_read(self) -> Iterator[Checked]:
        """Without gathering small batches into larger ones."""
        for index, part in enumerate(self._shard.slices):
            self._index = index
            with reading(part.file):
                for batch in READERS[part.file.format].read(part, self._options, self):
                    yield self._check(batch)

    def locate(self, index: int, place: int) -> str:
        part = self._shard.slices[index]
        reader = READERS[part.file.format]
        if part.file.format == "text" and self._options.text_unit == "file":
            return part.file.name
        return f"{part.file.name} {place_name(part)} {reader.places_before(part) + place}"

    def reject(
        self, place: int, cause: str, content: str | bytes, index: int | None = None
    ) -> None:
        index = self._index if index is None else index
        if not self._options.skip_bad_rows:
            raise DatasetError(f"{self.locate(index, place)}: {cause}")
        # Escaped like this, bytes that are not UTF-8 can be got back from `_rejected.jsonl`.
        text = content if isinstance(content, str) else content.decode(errors="surrogateescape")
        self.rejected.append({"slice": index, "place": place, "cause": cause, "content": text})

    def mend(self, text: str) -> str:
        mended, count = _SURROGATE.subn("\ufffd", text)
        self.surrogates += count
        return mended

    def note_extent(self, places: int) -> None:
        self.extents[self._index] = places

    def _check(self, batch: Batch) -> Checked:
        values, count = batch.values, len(batch.places)
        nulls, chats, good = np.zeros(count, bool), np.zeros(count, bool), list(range(count))
        if isinstance(values, pa.Array) and holds_text(values.type):
            values = as_binary(values)
            nulls = values.is_null().to_numpy(zero_copy_only=False)
            values = values.fill_null(b"") if values.null_count else values
        elif isinstance(values, list) and isinstance(values[0], bytes):
            offsets = offsets_of(list(map(len, values)))
            buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(values))]
            values = pa.Array.from_buffers(pa.large_binary(), count, buffers)  # one is not copied
        try:
            documents = Documents.of(values)
            documents.check_utf8()
        except InputError:  # something is not plain text, so look at each row
            items = values.to_pylist() if isinstance(values, pa.Array) else values
            nulls |= [item is None for item in items]
            chats |= [isinstance(item, list) for item in items]
            texts = list(map(self._as_text, items, batch.places))
            good = [row for row, text in enumerate(texts) if text is not None]
            documents = Documents.of([text or "" for text in texts])
        kept = [as_type(batch.kept[field.name], field.type) for field in self._kept]
        places = np.column_stack([np.full(count, self._index), batch.places])
        checked = Checked(documents, nulls, chats, kept, places)
        return checked if len(good) == count else checked.take(good)

    def _as_text(self, item: Any, place: int) -> str | None:
        try:
            if isinstance(item, list):
                chat = Chat.of(self._spec, item, add_generation_prompt=False)
                return render(self._spec, chat, chat.variables)
            if isinstance(item, bytes):
                # Some programs write each half of a surrogate pair as three bytes of its own.
                halves = item.decode(errors="surrogatepass").encode("utf-16-le", "surrogatepass")
                return self.mend(halves.decode("utf-16-le", "surrogatepass"))
        except UnicodeDecodeError as error:
            self.reject(place, not_utf8(error), item)
        except InputError as error:
            self.reject(place, str(error), json.dumps(item, default=str))
        else:
            return item or ""
        return None


def place_name(part: Slice) -> str:
    return "item" if part.details == ARRAY else READERS[part.file.format].place_name
