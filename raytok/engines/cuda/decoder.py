"""Decodes a batch on the card. `kernels/decode.cu` spells the ids, and the host checks each row."""

from functools import cache
from typing import Any

import numpy as np

from raytok.data.documents import Documents
from raytok.data.rows import Offsets, Rows, runs_within
from raytok.engines.cuda import layout
from raytok.engines.cuda.interface import Buffer
from raytok.engines.cuda.lane import Lane
from raytok.engines.cuda.lanes import Lanes
from raytok.engines.native.engine import NativeDecoder
from raytok.tokens import Ids

_HEADER_WORDS = 2  # of `Spelled`


class UnknownId(Exception):
    """The CPU's decoder can say which."""


class CudaDecoder:
    def __init__(
        self, lanes: Lanes, tables: dict[str, Buffer], capacity: int, host: NativeDecoder
    ) -> None:
        self._lanes, self._host = lanes, host
        self._later = tables["later.entries"], tables["later.bytes"]
        kind = "first" if "first.entries" in tables else "later"
        self._first = tables[f"{kind}.entries"], tables[f"{kind}.bytes"]
        self._job_ids = capacity // layout.BLOCK_BYTES * layout.BLOCK_TOKENS - 1

    def decode(self, ids: Ids | Buffer, offsets: Offsets, skip_special_tokens: bool) -> Documents:
        """The ids may be on the host or on the card."""
        runs = list(runs_within(offsets, self._job_ids, 1))

        def run(lane: Lane, index: int) -> Documents:
            bounds = offsets[runs[index][0] : runs[index][1] + 1]
            start, count = int(bounds[0]), int(bounds[-1] - bounds[0])
            own = ids.part(start, count) if isinstance(ids, Buffer) else ids[start : start + count]
            return self._run(lane, own, bounds - start, bool(skip_special_tokens))

        return Documents.concatenate(self._lanes.map(run, len(runs)) or [Documents([])])

    def _run(self, lane: Lane, ids: Ids | Buffer, offsets: Offsets, skips: bool) -> Documents:
        @cache
        def on_host() -> Rows:
            if not isinstance(ids, Buffer):
                return Rows(ids, offsets)
            array = lane.download(ids)
            if ((narrow := array.astype(np.int32)) != array).any():
                raise UnknownId
            return Rows(narrow, offsets)

        spelled = self._spell(lane, ids, offsets, skips) if offsets[-1] <= self._job_ids else None
        if spelled is None:
            return self._host.decode_rows(on_host(), skips)
        return Documents(*self._host.adopt_rows(*spelled, lambda row: on_host().row(row), skips))

    def _spell(
        self, lane: Lane, ids: Ids | Buffer, offsets: Offsets, skips: bool
    ) -> tuple[Any, Offsets] | None:
        """The text and its offsets, or None if the lane has no room for it."""
        space, stream, rows, count = lane.space, lane.stream, len(offsets) - 1, int(offsets[-1])
        given: list[Any] = [offsets] if isinstance(ids, Buffer) else [offsets, ids]
        inbox = space.inbox[: 4 * sum(map(len, given))].view(np.int32)
        stream.upload(space["job"], np.concatenate(given, out=inbox, casting="same_kind"))
        starts = space["job"].part(0, rows + 1, np.int32)
        if not isinstance(ids, Buffer):
            ids = space["job"].part(starts.nbytes, count, np.int32)

        width, blocks = ids.dtype.itemsize // 4, count // layout.BLOCK_TOKENS + 1
        entries, long_bytes = self._later
        tokens = (
            *(ids.part(0, count * width, np.uint32), np.uint32(width), np.uint32(count)),
            *(entries, np.uint32(entries.count // 16), np.uint32(layout.SKIPPABLE * skips)),
        )
        header = space["result"].part(0, _HEADER_WORDS + rows + 1, np.int32)
        text = space["result"].part(header.nbytes, space["result"].count - header.nbytes)
        firsts, counts, places = (
            space["scratch"].part(0, count // 32 + 1),
            space["counts"],
            space["slots"],
        )
        row_blocks, threads = rows // layout.THREADS + 1, layout.THREADS
        stream.zero(firsts)
        stream.zero(header.part(0, _HEADER_WORDS))
        stream.launch(
            "mark_first_tokens", row_blocks, threads, *tokens, starts, np.uint32(rows), firsts
        )
        stream.launch(
            "measure_tokens", blocks, threads, *tokens, self._first[0], firsts, counts, header
        )
        stream.launch(
            "spell_tokens", blocks, threads, *tokens, long_bytes, *self._first, firsts, counts,
            places, text, np.uint32(text.count),
        )  # fmt: skip
        stream.launch("place_rows", row_blocks, threads, starts, np.uint32(rows), places, header)

        stream.download(words := space.outbox[: header.nbytes].view(np.int32), header)
        stream.wait()
        nbytes, has_unknown_id = words[:_HEADER_WORDS].tolist()
        if has_unknown_id:
            raise UnknownId
        if nbytes > text.count:
            return None
        stream.download(utf8 := space.outbox[header.nbytes :][:nbytes], text.part(0, nbytes))
        stream.wait()
        return utf8, words[_HEADER_WORDS:].astype(np.int64)
