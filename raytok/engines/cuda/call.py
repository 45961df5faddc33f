"""One call to the CUDA engine: its jobs, and the one copy that brings their ids together."""

from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

from raytok.data.documents import Documents
from raytok.data.rows import Offsets, Rows
from raytok.engines.base import Fallback
from raytok.engines.cuda import workspace
from raytok.engines.cuda.interface import Buffer, Device, DeviceRows
from raytok.engines.cuda.lane import Lane, Result
from raytok.engines.cuda.lanes import Lanes
from raytok.engines.cuda.results import ResultMemory
from raytok.engines.native import _native
from raytok.engines.options import EncodeOptions
from raytok.tokens import Ids


class _Output(NamedTuple):
    """A job's ids. They are still in the lane's memory, and the patches not yet put in."""

    ids: Ids
    ends: Any
    """Of each row, with the patches."""
    nbytes: int
    patches: tuple[Offsets, Ids, Offsets] | None = None
    """Where each stretch starts and stops in `ids`, and the right ids with their offsets."""

    def write(self, target: Ids) -> Ids:
        if self.patches:
            _native.splice(self.ids, *self.patches, target)
        else:
            target[:] = self.ids
        return target


class Call:
    def __init__(
        self,
        documents: Documents,
        options: EncodeOptions,
        fallback: Fallback,
        cuts: _native.Cuts,
        job_bytes: int,
    ) -> None:
        self._documents, self._options, self._fallback = documents, options, fallback
        self._cuts, self._frame = cuts, len(options.before) + len(options.after)
        self._holds_strings = documents.holds_strings
        self.source = (
            _native.Source(documents.strings)
            if self._holds_strings
            else _native.Source(documents.utf8, documents.offsets)
        )
        self.jobs = self.source.plan(cuts, job_bytes, workspace.row_bytes(self._frame))
        self._offsets = np.zeros(len(documents) + 1, np.int64)
        self._sizes: list[int] = []

    def to_host(self, lanes: Lanes) -> Rows:
        if len(self.jobs) == 1:
            return lanes.map(self._only_job, 1)[0]
        # An id a byte is enough, unless a prefix or a normalizer adds a great deal.
        memory = ResultMemory(self.source.max_bytes + len(self._documents) * self._frame)
        ids = memory.ids
        # Where a job's ids go is known once the jobs before it have been counted.
        bases = [Future[int]() for _ in self.jobs[1:]]

        def run(lane: Lane, index: int) -> Ids | None:
            """Returns the ids if there is no room for them."""
            count = 0
            try:
                output, _ = self._run(lane, self.jobs[index], deliver_ids=True)
                count = int(output.ends[-1])
            finally:
                base = bases[index - 1].result() if index else 0
                if index < len(bases):
                    bases[index].set_result(base + count)
            self._place(self.jobs[index], output, base)
            if base + count > len(ids):
                return output.write(np.empty(count, np.int32))
            output.write(ids[base : base + count])
            return None

        overflow = [part for part in lanes.map(run, len(self.jobs)) if part is not None]
        self._count_bytes()
        kept = memory.keep(self._offsets.item(-1) - sum(map(len, overflow)))
        return Rows(np.concatenate([kept, *overflow]) if overflow else kept, self._offsets)

    def _only_job(self, lane: Lane, index: int) -> Rows:
        output, _ = self._run(lane, self.jobs[index], deliver_ids=True)
        self._offsets[1:], self._documents.nbytes = output.ends, output.nbytes
        return Rows(output.write(np.empty(self._offsets.item(-1), np.int32)), self._offsets)

    def to_device(self, lanes: Lanes, device: Device) -> DeviceRows:
        def run(lane: Lane, index: int) -> tuple[Buffer, _Output]:
            output, on_device = self._run(lane, self.jobs[index], deliver_ids=False)
            if on_device is None:
                return lane.upload(output.write(np.empty(output.ends[-1], np.int32))), output
            part = lane.stream.allocate(on_device.count, np.int32)
            lane.stream.copy(part, on_device)
            lane.stream.wait()
            return part, output

        results, base = lanes.map(run, len(self.jobs)), 0
        for job, (part, output) in zip(self.jobs, results, strict=True):
            self._place(job, output, base)
            base += part.count
        self._count_bytes()
        offsets = lanes.map(lambda lane, _: lane.upload(self._offsets), 1)
        parts = [part for part, _ in results]
        return DeviceRows(device.hand_over(parts, np.int32), device.hand_over(offsets, np.int64))

    def _run(
        self, lane: Lane, job: _native.Job, deliver_ids: bool
    ) -> tuple[_Output, Buffer | None]:
        """Also gives the ids where they are on the device, if they are all right and only there."""
        if not job.fits:
            return self._without_the_card(job), None
        options = self._options
        result = lane.run(self.source, job, options, deliver_ids)
        # The kernels frame each row, also where it is only a part of a document.
        start = 0 if job.opens else len(options.before)
        stop = len(result.ids) - (0 if job.closes else len(options.after))
        ends = result.offsets[1:] - np.int64(start + len(result.ids) - stop)
        output = _Output(result.ids[start:stop], ends, result.nbytes)
        if not result.reasons:
            return output, None if deliver_ids else lane.ids_on_device(result).part(
                start, stop - start
            )
        if not deliver_ids:
            lane.stream.download(result.ids, lane.ids_on_device(result))
        return self._patched(output, lane, result, len(options.before) - start), None

    def _patched(self, output: _Output, lane: Lane, result: Result, first_token: int) -> _Output:
        documents, rows, tokens = lane.stretches(result, self._cuts)
        patches = self._fallback(documents, self._options.bare, result.reasons)
        bounds = tokens + np.repeat(rows * self._frame + first_token, 2)
        gained = np.diff(patches.offsets) - (tokens[1::2] - tokens[::2])
        ends = output.ends + np.bincount(rows, gained, len(output.ends)).astype(np.int64).cumsum()
        return output._replace(ends=ends, patches=(bounds, patches.ids, patches.offsets))

    def _without_the_card(self, job: _native.Job) -> _Output:
        if self._holds_strings:
            text = Documents([self._documents.strings[job.first_row][job.start : job.stop]])
        else:
            utf8 = self._documents.row(job.first_row)[job.start : job.stop]
            text = Documents(utf8, np.array([0, len(utf8)]))
        rows = self._fallback(text, self._options.between(job.opens, job.closes), ["no safe cut"])
        return _Output(rows.ids, rows.offsets[1:], text.nbytes)

    def _place(self, job: _native.Job, output: _Output, base: int) -> None:
        self._sizes.append(output.nbytes + (0 if job.closes else self._cuts.gap))
        if job.closes:
            self._offsets[job.first_row + 1 : job.first_row + 1 + job.rows] = output.ends + base

    def _count_bytes(self) -> None:
        self._documents.nbytes = sum(self._sizes)
