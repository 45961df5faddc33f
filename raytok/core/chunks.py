"""Cuts a text between tokens, into chunks that each fit a length when encoded by themselves."""

from bisect import bisect_left, bisect_right

import numpy as np

from raytok.core.calls import Call
from raytok.core.core import Core
from raytok.core.input_options import check_count, check_overlap
from raytok.data.documents import Documents, utf8_size
from raytok.engines.alignment import START, STOP
from raytok.engines.options import EncodeOptions, Span
from raytok.errors import InputError
from raytok.loading.spec import Spec


def chunk_call(
    spec: Spec, text: str, max_length: int, overlap: int, add_special: bool, split: bool
) -> Call[list[Span]]:
    utf8_size(text, "the text")
    options = EncodeOptions.of(spec, add_special, split)
    special = len(options.before + options.after)
    check_count("max_length", max_length, special + 1, ", for the special tokens and one more")
    check_overlap("overlap", overlap, room := int(max_length) - special)
    return Call(_chunk, [Documents([text])], (options.bare, room, int(overlap)))


def _chunk(core: Core, batches: list[Documents], how: tuple[EncodeOptions, int, int]) -> list[Span]:
    [texts], (options, room, overlap) = batches, how
    rows = core.encode_documents(texts, options)
    places = core.cascade.align(texts, rows, options.split_special_tokens)
    [text], starts, stops = texts.strings, places[:, START], places[:, STOP]
    if not len(places):
        return []
    # Tokens that share a character cannot be parted.
    cuts = [0, *(1 + np.flatnonzero(starts[1:] >= stops[:-1])).tolist(), len(places)]

    def span(first: int, last: int) -> Span:
        """With what the tokenizer has dropped after it, such as an accent, but for blanks."""
        start, stop = int(starts[cuts[first]]), int(stops[cuts[last] - 1])
        dropped = text[stop : starts[cuts[last]] if last + 1 < len(cuts) else None]
        start = start if first else start - len(text[:start].lstrip())
        return start, stop + len(dropped.rstrip())

    def fits(start: int, stop: int) -> bool:
        """Out of its context, the start of a chunk may take more tokens."""
        return len(core.encode_documents(Documents([text[start:stop]]), options).ids) <= room

    chunks, first, done = [], 0, 0
    while done + 1 < len(cuts):
        last = max(bisect_right(cuts, cuts[first] + room) - 1, done + 1)
        while last > done and not fits(*span(first, last)):
            last -= 1
        if last > done:
            chunks.append(span(first, done := last))
            first = bisect_left(cuts, cuts[last] - overlap, first + 1)
        elif first < done:  # the overlap leaves no room to get on
            first += 1
        else:
            start, stop = span(first, first + 1)
            raise InputError(
                f"characters {start} to {stop} cannot be parted, and take more than the {room} ids "
                "that max_length leaves"
            )
    return chunks
