"""What the host and the kernels must agree on. The kernels get `CONSTANTS` as macros."""

import re
from importlib.resources import files

import numpy as np

from raytok.compiler import automaton

THREADS = 256
CHUNK_BYTES = 32
"""A thread's share of the text, so that it owns one 32-bit word of each bitmap."""
BLOCK_BYTES = THREADS * CHUNK_BYTES
MERGE_THREADS = 128

MAX_PIECE_BYTES = 1024
MAX_SCAN_STEPS = 4096
"""What one thread may spend looking for matches. Above `CHUNK_BYTES` squared, so a thread only
ever gives up inside the last document that it touches."""

ID_BITS = 21
RANK_BITS = 22
INLINE_KEY_BYTES = 12

MERGE_QUEUES = {"queue_8": 2, "queue_16": 9, "queue_32": 17, "queue_long": 33}
"""The queues of pieces to merge, each with the bytes of the shortest piece that it takes."""

REASONS = ("step budget", "long piece", "no token", "not normalized")
"""Why the kernels leave a document unfinished."""

MAX_FRAME_IDS = 25
TEXT_PADDING_BYTES = 32

JOB = np.dtype(
    [(name, "i4") for name in ("size", "documents", "split_special", "deliver_ids", "malformed")]
    + [("before", "i4"), ("after", "i4"), ("frame", "i4", MAX_FRAME_IDS)]
)
"""The header of a job. The text follows, then padding, then the documents' int32 offsets."""

RESULT = np.dtype(
    [(name, "i4") for name in ("ids", "size", "malformed", "unused")]
    + [("troubles", "i4", len(REASONS))]
)
"""The header of a result. The int32 offsets follow, then padding, then the ids."""

# Flags above the id of an added token.
SPECIAL, LSTRIP, RSTRIP, SINGLE_WORD = (1 << (ID_BITS + bit) for bit in range(4))
# Traits of a character, for added tokens.
IS_SPACE, IS_WORD = 1, 2
# Flags above a character's combining order.
COMBINING, REPLACED = 0x40, 0x80
# How a split treats its matches.
CUT_BEFORE, CUT_AFTER, DROP_MATCHES, DROP_GAPS = 1, 2, 4, 8
# Which segments get a prefix.
BARE_ONLY, FIRST_ONLY = 1, 2

# The last byte of a token's spelling, as `native/csrc/decoder.h` has it.
SIZE_MASK, SPELLED_ELSEWHERE, SKIPPABLE, FALLBACK_BYTE, NO_SPELLING = 15, 16, 32, 64, 128
BLOCK_TOKENS = BLOCK_BYTES // 8
"""A block's share of the ids to decode."""

NONE = 0xFFFFFFFF
WIDE = 0xFF
"""In place of a byte's class: it is part of a longer character."""

MAX_CLASSES = automaton.MAX_CLASSES
MAX_TRANSITIONS = automaton.MAX_TRANSITIONS

CONSTANTS = {
    name: value for name, value in dict(globals()).items() if name.isupper() and type(value) is int
}

_KERNEL_FILES = (
    *("common.cuh", "text.cuh", "hash.cuh"),
    *("documents.cu", "added.cu", "normal.cu", "prefix.cu", "split.cu"),
    *("lookup.cu", "merge.cu", "scatter.cu", "decode.cu"),
)


def kernel_source() -> str:
    """All the kernels as one translation unit, for NVRTC and for the emulator alike."""
    folder = files(__package__) / "kernels"
    macros = "".join(f"#define {name} {value:#x}\n" for name, value in CONSTANTS.items())
    return macros + "".join(
        f'#line 1 "{name}"\n{(folder / name).read_text("utf-8")}' for name in _KERNEL_FILES
    )


def kernel_bounds(source: str) -> dict[str, int]:
    """The threads in a block of each kernel."""
    declarations = re.findall(r"^KERNEL\((\w+)\) (\w+)\(", source, re.MULTILINE)
    return {name: CONSTANTS[threads] for threads, name in declarations}


def round_up(size: int, multiple: int = 16) -> int:
    return -(-size // multiple) * multiple


def job_offsets_at(size: int) -> int:
    """The byte at which the offsets start, in a job with `size` bytes of text."""
    return JOB.itemsize + round_up(size) + TEXT_PADDING_BYTES


def result_ids_at(documents: int) -> int:
    """The byte at which the ids start, in the result for so many documents."""
    return RESULT.itemsize + round_up(4 * (documents + 1))
