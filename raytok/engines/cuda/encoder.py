"""The five steps from text to ids, as kernel launches. Each is explained in its `.cu` file.

Nothing here runs for a request: the launches are captured once for each size class, and a
request replays the graph.
"""

from dataclasses import dataclass, replace

import numpy as np

from raytok.compiler.pipeline import Normalize
from raytok.engines.cuda import layout
from raytok.engines.cuda.interface import Argument, Buffer, Stream
from raytok.engines.cuda.steps import FindAdded, Pipeline, Prefix, Split
from raytok.engines.cuda.workspace import Workspace

_PREFIX_RULES = {
    "all": 0,
    "bare": layout.BARE_ONLY,
    "first bare": layout.BARE_ONLY | layout.FIRST_ONLY,
}
_DROP_RULES = {"nothing": 0, "matches": layout.DROP_MATCHES, "gaps": layout.DROP_GAPS}

# Kernels that loop over their work get at most this many blocks.
MAX_MERGE_BLOCKS = 1024
MAX_DELIVERY_BLOCKS = 16  # enough to fill the bus, and the other streams keep the rest of the card


@dataclass(frozen=True)
class Text:
    """A job, and what the steps have marked on it so far. See `kernels/common.cuh`."""

    job: Buffer
    blocks: int
    starts: Buffer
    ends: Buffer
    covered: Buffer
    emitted: Buffer
    trouble: Buffer
    slots: Buffer
    gains: Buffer | None = None
    """Where spaces were put in, by their positions before that."""

    @property
    def marks(self) -> tuple[Buffer, ...]:
        return self.starts, self.ends, self.covered, self.emitted, self.trouble, self.slots


class Encoder:
    """Queues the kernels for jobs of fewer than `size` bytes."""

    def __init__(
        self, pipeline: Pipeline, tables: dict[str, Buffer], space: Workspace, size: int
    ) -> None:
        self._pipeline, self._tables, self._space, self._size = pipeline, tables, space, size

    def encode(self, stream: Stream) -> Text:
        self._stream = stream
        zeroed, self._tally, self._bitmaps = self._space.scratch_for(self._size)
        stream.zero(zeroed)

        text = self._mark_documents()  # 1. Hard ends
        for index, step in enumerate(self._pipeline.steps):
            match step:
                case FindAdded():
                    text = self._find_added(text, step, f"{index}.")
                case Normalize():
                    self._check_normalized(text, f"{index}.")
                case Prefix():
                    text = self._insert_prefixes(text, step)
                case Split():
                    text = self._split(text, step, f"{index}.")  # 2. Split
        self._split_unjoinable(text)
        self._look_up(text)  # 3. Look up
        self._merge(text)  # 4. Merge
        self._scatter(text)  # 5. Scan and scatter
        return text

    def _mark_documents(self) -> Text:
        starts, covered, emitted, trouble = (next(self._bitmaps) for _ in range(4))
        job, slots = self._space["job"], self._space["slots"]
        blocks = self._size // layout.BLOCK_BYTES
        text = Text(job, blocks, starts, starts, covered, emitted, trouble, slots)
        self._launch("mark_documents", text, starts)
        return text

    def _find_added(self, text: Text, step: FindAdded, own: str) -> Text:
        new_ends, traits = next(self._bitmaps), self._tables.get(own + "traits")
        self._launch(
            "find_added", text, *self._read(own, "first_bytes", "inner_pairs"),
            *self._hash_table(own + "edges"), self._tables[own + "node_tokens"], traits,
            text.ends, new_ends, text.covered, text.emitted, text.slots, text.trouble, self._tally,
        )  # fmt: skip
        if any(token.lstrip or token.rstrip for token in step.tokens):
            self._launch(
                "strip_added", text, traits, text.starts, text.emitted, text.slots,
                new_ends, text.covered, text.trouble, self._tally,
            )  # fmt: skip
        return replace(text, ends=new_ends)

    def _check_normalized(self, text: Text, own: str) -> None:
        self._launch(
            "check_normalized", text, self._tables[own + "properties"],
            *self._hash_table(own + "unstable_pairs"), text.ends, text.trouble, self._tally,
        )  # fmt: skip

    def _insert_prefixes(self, text: Text, step: Prefix) -> Text:
        gains, counts = next(self._bitmaps), self._space["counts"]
        self._launch(
            "choose_prefixes", text, np.uint32(_PREFIX_RULES[step.segments]),
            np.uint32(ord(step.space)), text.starts, text.ends, text.covered, gains, counts,
        )  # fmt: skip
        starts, ends, covered, emitted, trouble = (next(self._bitmaps) for _ in range(5))
        job, slots = self._space["grown_job"], self._space["grown_slots"]
        grown = Text(job, text.blocks * 2, starts, ends, covered, emitted, trouble, slots, gains)
        self._launch("insert_prefixes", text, gains, counts, *text.marks, job, *grown.marks)
        return grown

    def _split(self, text: Text, step: Split, own: str) -> Text:
        transitions, sync_pairs = self._read(own, "transitions", "sync_pairs")
        rule = layout.CUT_BEFORE * step.cut_before | layout.CUT_AFTER * step.cut_after
        new_ends = next(self._bitmaps)
        self._launch(
            "split_by_regex", text, transitions, np.uint32(transitions.count),
            sync_pairs, np.uint32(sync_pairs.count),
            *self._read(own, "byte_classes", "point_classes"),
            np.uint32(rule | _DROP_RULES[step.drop]),
            text.ends, new_ends, text.covered, text.trouble, self._tally,
        )  # fmt: skip
        return replace(text, ends=new_ends)

    def _split_unjoinable(self, text: Text) -> None:
        if "pairs" in self._tables:  # no later step needs `starts`, which `ends` may still be
            pairs = self._tables["ascii_pairs"], *self._hash_table("pairs")
            self._launch("split_unjoinable", text, *pairs, text.ends)

    def _look_up(self, text: Text) -> None:
        self._launch(
            "look_up_pieces", text, *self._hash_table("entries", words=4),
            self._tables["long_keys"], text.ends, text.covered, text.emitted, text.slots,
            *self._space.queues, text.trouble, self._tally,
        )  # fmt: skip

    def _merge(self, text: Text) -> None:
        self._stream.launch(
            "merge_pieces", min(text.blocks * 4, MAX_MERGE_BLOCKS), layout.MERGE_THREADS, text.job,
            self._tables["byte_ids"], self._tables.get("point_ids"),
            *self._hash_table("ranks"), self._tables["merged_ids"], *self._space.queues,
            text.ends, text.emitted, text.slots, text.trouble, self._tally,
        )  # fmt: skip

    def _scatter(self, text: Text) -> None:
        counts, result = self._space["counts"], self._space["result"]
        self._launch("count_tokens", text, text.emitted, counts)
        self._launch("scatter_tokens", text, text.emitted, counts, text.slots, self._tally, result)
        few_blocks = replace(text, blocks=min(text.blocks, MAX_DELIVERY_BLOCKS))
        self._launch("deliver", few_blocks, result, self._space.outbox_on_device)

    def _launch(self, kernel: str, text: Text, *arguments: Argument) -> None:
        self._stream.launch(kernel, text.blocks, layout.THREADS, text.job, *arguments)

    def _read(self, own: str, *names: str) -> list[Buffer]:
        return [self._tables[own + name] for name in names]

    def _hash_table(self, name: str, words: int = 1) -> tuple[Buffer, np.uint32]:
        """The entries, and the mask that turns a hash into a slot."""
        return self._tables[name], np.uint32(self._tables[name].count // words - 1)
