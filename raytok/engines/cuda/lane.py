"""One stream with its workspace and graphs. It runs one job at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from raytok.data.documents import Documents
from raytok.engines.cuda import layout
from raytok.engines.cuda.encoder import Encoder, Text
from raytok.engines.cuda.interface import Buffer, Device
from raytok.engines.cuda.steps import Pipeline
from raytok.engines.cuda.workspace import Workspace
from raytok.engines.options import EncodeOptions
from raytok.tokens import Ids

SIZE_CLASS_STEP = 4


@dataclass(frozen=True)
class Outcome:
    """Its arrays and its buffer are the lane's, and last until the lane's next job."""

    offsets: NDArray[np.int32]
    ids: Ids
    ids_on_device: Buffer
    unfinished: dict[int, Sequence[int]] = field(default_factory=dict)
    reasons: tuple[str, ...] = ()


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
        self, documents: Documents, options: EncodeOptions, deliver_ids: bool = True
    ) -> Outcome:
        """One copy in, one graph launch and one wait."""
        size_class = self.load(documents, options, deliver_ids)
        self.launch(size_class)
        self.stream.wait()

        outbox = self.space.outbox
        header = outbox[: layout.RESULT.itemsize].view(layout.RESULT)[0]
        if header["malformed"]:
            raise MalformedText
        ids_at, id_count = layout.result_ids_at(len(documents)), int(header["ids"])
        reasons = tuple(layout.REASONS[reason] for reason in header["troubles"].nonzero()[0])
        return Outcome(
            offsets=np.frombuffer(outbox, np.int32, len(documents) + 1, layout.RESULT.itemsize),
            ids=np.frombuffer(outbox, np.int32, id_count if deliver_ids else 0, ids_at),
            ids_on_device=self.space["result"].part(ids_at, id_count, np.int32),
            unfinished=self._troubles(documents, size_class, int(header["size"]))
            if reasons
            else {},
            reasons=reasons,
        )

    def load(self, documents: Documents, options: EncodeOptions, deliver_ids: bool) -> int:
        """Queue the copy of a job to the device. Returns its size class."""
        inbox, size = self.space.inbox, documents.nbytes
        frame = (*options.before, *options.after, *[0] * layout.MAX_FRAME_IDS)
        inbox[: layout.JOB.itemsize].view(layout.JOB)[0] = (
            *(size, len(documents), options.split_special_tokens, deliver_ids, False),
            *(len(options.before), len(options.after), frame[: layout.MAX_FRAME_IDS]),
        )
        inbox[layout.JOB.itemsize : layout.JOB.itemsize + size] = documents.utf8
        offsets_at = layout.job_offsets_at(size)
        end = offsets_at + 4 * (len(documents) + 1)
        inbox[offsets_at:end].view(np.int32)[:] = documents.offsets
        self.stream.upload(self.space["job"], inbox[:end])
        return min(size_class for size_class in self._graphs if size_class > size)

    def launch(self, size_class: int) -> None:
        self.stream.replay(self._graphs[size_class])

    def _troubles(
        self, documents: Documents, size_class: int, size: int
    ) -> dict[int, Sequence[int]]:
        """The places that the kernels gave up on, by row. `size` includes any prefixes."""
        text = self._texts[size_class]
        bitmap = np.empty(size // 32 + 1, np.uint32)
        starts = np.empty(len(documents) + 1, np.int32)
        self.stream.download(bitmap, text.trouble.part(0, len(bitmap)))
        self.stream.download(starts, text.job.part(layout.job_offsets_at(size), starts.nbytes))
        self.stream.wait()

        words = np.flatnonzero(bitmap)
        bits = np.flatnonzero(np.unpackbits(bitmap[words].view(np.uint8), bitorder="little"))
        places = words[bits // 32] * 32 + bits % 32
        rows = np.searchsorted(starts, places, "right") - 1
        # Prefixes push a place a few bytes on. It only guides where to cut, so that does no harm.
        places = np.minimum(places - starts[rows], documents.sizes[rows] - 1)
        distinct_rows, firsts = np.unique(rows, return_index=True)
        groups = np.split(places, firsts[1:])
        return {int(row): group.tolist() for row, group in zip(distinct_rows, groups, strict=True)}
