"""The scanner in C++ reads JSON Lines exactly as the reader in Python does."""

import json
import random

import numpy as np
import pytest

from raytok.datasets.options import JobOptions
from raytok.datasets.readers import json_scanner
from raytok.datasets.readers.columns import MISSING
from raytok.datasets.readers.json_bounds import numbered_rows
from raytok.datasets.readers.json_rows import parse_rows
from raytok.datasets.readers.lines import Text
from raytok.datasets.shard.reader import SURROGATE
from raytok.engines.native import _native
from tests import assets

CHARACTERS = [*'ab "\\/\n\t\b\x00\x7f[{', "é", "潮", "🌊", "\u2028", "plain words " * 5]
SCALARS = [None, True, False, 0, -7, 10**17, 2**63, -(10**30), 1.5, -2e-9, 1e300]
DAMAGE = [
    *(b'"', b"\\", b",", b":", b"{", b"}", b"[", b"]", b" ", b"\r", b"\t", b"\x0b", b"\x00"),
    *(b"0", b"-", b".", b"e", b"+", b"1e999", b"9" * 5000, b"NaN", b"nul", b"-0", b"[" * 2000),
    *(b"\\u", b"\\u00", b"\\ud800", b"\\udc00", b"\\uD83C\\uDF0A", b"\\ud83c\\u0041", b"\\x"),
    *(b"\xff", b"\xc3", b"\xed\xa0\x80", b"\xef\xbb\xbf", b'"text":"again",', b'"Text":1,'),
    b'"\\u0074ext":"spelled",',
]


def text(generator):
    return "".join(generator.choices(CHARACTERS, k=generator.choice([0, 1, 3, 20, 90])))


def value(generator, depth=0):
    kind = generator.randrange(4 if depth < 3 else 2)
    if kind < 2:
        return text(generator) if kind else generator.choice(SCALARS)
    items = [value(generator, depth + 1) for _ in range(generator.randrange(3))]
    return items if kind == 2 else {text(generator): item for item in items}


def line(generator, column, damage):
    fields = [(column, text(generator)), ("id", value(generator)), ("other", value(generator))]
    if generator.random() < damage / 4:
        fields[0] = column, generator.choice([value(generator), ' [ {"role": "user"}]'])
    written = json.dumps(
        dict(generator.sample(fields, 3)),
        ensure_ascii=generator.random() < 0.5,
        separators=generator.choice([(",", ":"), (", ", " :\t")]),
    ).encode()
    while generator.random() < damage:
        at = generator.choice([1, len(written), *[generator.randint(0, len(written))] * 6])
        written = (
            written[:at] + generator.choice([b"", *DAMAGE]) + written[at + generator.randrange(2) :]
        )
    return generator.choice([written] * 30 + [b"", b" \r", written + b"\r"])


class Record:
    """A `Faults` that notes what it is told."""

    def __init__(self):
        self.told = []

    def reject(self, *arguments):
        self.told.append(arguments)

    def mend(self, text):
        self.told += SURROGATE.findall(text)
        return text

    def note_extent(self, places):
        self.extent = places


def listed(values):
    return values if isinstance(values, list) else values.to_pylist()


@pytest.mark.parametrize(("column", "keep"), [("text", ()), ("text", ("id",)), ("body", ("id",))])
def test_both_accept_and_refuse_the_same_lines(column, keep, monkeypatch):
    monkeypatch.setattr(json_scanner, "SLOW_BYTES", 0)  # so that the scanner tries most lines
    options, generator = JobOptions(column=column, keep=keep), random.Random(0)
    lines = [line(generator, column, 0.4) for _ in range(300_000 if assets.is_exhaustive else 4000)]
    slow, fast = Record(), Record()
    wanted = [
        (n, v, [*k]) for n, _, v, k in parse_rows(numbered_rows(lines, 0, slow), options, slow)
    ]

    # A block of its own, with no room after it, lets the sanitizer see any read past its end.
    starts = range(0, len(lines), 3)
    blocks = (np.frombuffer(b"\n".join([*lines[n : n + 3], b""]), np.uint8).copy() for n in starts)
    batches = list(
        json_scanner.scan(Text(None, 0, b"\n"), map(memoryview, blocks), 0, options, fast)
    )
    found = [
        (int(number), text, kept)
        for batch in batches
        for number, text, *kept in zip(
            batch.places, listed(batch.values), *map(listed, batch.kept.values()), strict=True
        )
    ]
    assert len(found) == len(wanted)
    for ours, theirs in zip(found, wanted, strict=True):
        assert repr(ours) == repr(theirs), lines[theirs[0] - 1]
    assert fast.told == slow.told and fast.extent == len(lines)
    scanned = sum(len(batch.places) for batch in batches if batch.is_valid)
    assert len(lines) / 3 < scanned < len(wanted) and len(slow.told) > len(lines) / 10
    assert not keep or any(kept == [MISSING] for *_, kept in wanted)


def test_the_scanner_leaves_no_ordinary_line_to_python():
    generator = random.Random(1)
    block = b"".join(line(generator, "text", 0) + b"\n" for _ in range(2000))
    scanner = _native.JsonLines(["text", "id"], False)
    assert scanner.scan(np.frombuffer(block, np.uint8), 0) == (len(block), 2000)
