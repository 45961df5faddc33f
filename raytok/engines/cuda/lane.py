"""One stream with its workspace and graphs. It runs one job at a time."""

import struct
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from raytok.data.documents import Documents
from raytok.data.rows import Offsets
from raytok.engines.cuda import layout
from raytok.engines.cuda.encoder import Encoder, Text
from raytok.engines.cuda.interface import Buffer, Device
from raytok.engines.cuda.steps import Pipeline
from raytok.engines.cuda.workspace import Workspace
from raytok.engines.native import _native
from raytok.engines.options import EncodeOptions
from raytok.tokens import Ids

SIZE_CLASS_STEP = 4

_RESULT = struct.Struct(f"{layout.RESULT.itemsize // 4}i")


class Result(NamedTuple):
    """Its arrays are the lane's, and last until the lane's next job."""

    nbytes: int
    grown_bytes: int
    """With the spaces that the kernels put in."""
    offsets: Ids
    ids: Ids
    """They are there only if they were delivered, or have been fetched."""
    reasons: list[str]
    """Why some of the ids are wrong."""


class Stretches(NamedTuple):
    documents: Documents
    rows: Offsets
    tokens: Offsets
    """For each: how many of the job's tokens are before its start, and before its end."""


class MalformedText(Exception):
    """The job is not UTF-8. Only the caller knows the row numbers that a user would recognise."""


class Lane:
    def __init__(
        self, device: Device, pipeline: Pipeline, tables: dict[str, Buffer], capacity: int
    ) -> None:
        self.stream = device.stream()
        self.space = Workspace(device, pipeline, capacity)
        self._graphs: dict[int, object] = {}
        self._texts: dict[int, Text] = {}
        size = capacity
        while size >= layout.BLOCK_BYTES:
            self._capture(Encoder(pipeline, tables, self.space, size), size)
            size //= SIZE_CLASS_STEP
        self.stream.wait()

    def _capture(self, encoder: Encoder, size: int) -> None:
        def record() -> None:
            self._texts[size] = encoder.encode(self.stream)

        self._graphs[size] = self.stream.capture(record)

    def run(
        self, source: _native.Source, job: _native.Job, options: EncodeOptions, deliver_ids: bool
    ) -> Result:
        """One copy in, one graph launch and one wait."""
        nbytes = self.load(source, job, options, deliver_ids)
        self.launch(nbytes)
        self.stream.wait()

        outbox = self.space.outbox
        id_count, grown_bytes, malformed, _, *troubles = _RESULT.unpack_from(outbox.data)
        if malformed:
            raise MalformedText
        return Result(
            nbytes,
            grown_bytes,
            np.frombuffer(outbox, np.int32, job.rows + 1, _RESULT.size),
            np.frombuffer(outbox, np.int32, id_count, layout.result_ids_at(job.rows)),
            [reason for reason, flag in zip(layout.REASONS, troubles, strict=True) if flag],
        )

    def load(
        self, source: _native.Source, job: _native.Job, options: EncodeOptions, deliver_ids: bool
    ) -> int:
        """Queue the copy of a job to the device. Returns the bytes of its text."""
        inbox, (before, after, split, *_) = self.space.inbox, options
        nbytes = source.write(job, inbox[layout.JOB.itemsize :], layout.TEXT_PADDING_BYTES)
        header = (
            nbytes,
            job.rows,
            split,
            deliver_ids,
            False,
            len(before),
            len(after),
            *before,
            *after,
        )
        struct.pack_into(f"{len(header)}i", inbox.data, 0, *header)
        end = layout.job_offsets_at(nbytes) + 4 * (job.rows + 1)
        self.stream.upload(self.space["job"], inbox[:end])
        return nbytes

    def launch(self, nbytes: int) -> None:
        self.stream.replay(self._graphs[self.size_class(nbytes)])

    def size_class(self, nbytes: int) -> int:
        return min(size for size in self._graphs if size > nbytes)

    def upload(self, array: NDArray[Any]) -> Buffer:
        buffer = self.stream.allocate(len(array), array.dtype)
        self.stream.upload(buffer, array)
        self.stream.wait()
        return buffer

    def download(self, buffer: Buffer) -> NDArray[Any]:
        self.stream.download(array := np.empty(buffer.count, buffer.dtype), buffer)
        self.stream.wait()
        return array

    def ids_on_device(self, result: Result) -> Buffer:
        start = layout.result_ids_at(len(result.offsets) - 1)
        return self.space["result"].part(start, len(result.ids), np.int32)

    def stretches(self, result: Result, cuts: _native.Cuts) -> Stretches:
        """The text around the places that the kernels gave up on."""
        marked, bitmaps = self._texts[self.size_class(result.nbytes)], []
        sizes = result.grown_bytes, result.grown_bytes, result.nbytes
        buffers = marked.trouble, marked.emitted, marked.gains
        for words, size, buffer in zip(self.space.marks, sizes, buffers, strict=True):
            bitmaps.append(bitmap := words[: size // 64 + 1 if buffer else 0])
            if buffer:
                self.stream.download(bitmap, buffer.part(0, 2 * len(bitmap)))
        self.stream.wait()

        inbox, starts_at = self.space.inbox, layout.job_offsets_at(result.nbytes)
        text = np.frombuffer(inbox, np.uint8, result.nbytes, layout.JOB.itemsize)
        starts = np.frombuffer(inbox, np.int32, len(result.offsets), starts_at)
        utf8, offsets, rows, tokens = cuts.find_stretches(text, starts, *bitmaps)
        return Stretches(Documents(utf8, offsets), rows, tokens)
