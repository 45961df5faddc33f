"""Remembers the ids of prompts' beginnings, so a conversation's next turn encodes only its end.

The cache is a tree of chunks of text that end at safe cuts. A hit compares the text itself, so
it is exact. A new prompt is stored in ever larger chunks, so that prompts which share only
a system prompt come to share most of it. A conversation's small chunks are joined as it grows, so
it never has more than a few.
"""

from __future__ import annotations

import sys
import threading
from collections import OrderedDict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from raytok.compiler.cuts import FIRST_WINDOW, LOOKAHEAD, Cuts
from raytok.forks import renew_now_and_after_forks
from raytok.tokens import Ids

KEY_CHARACTERS = 256
"""The shortest chunk. A chunk is found by this much of its text."""
FIRST_CHUNK_CHARACTERS = 1024
CHUNK_GROWTH = 4
MIN_PROMPT_CHARACTERS = 32 * 1024
"""For a shorter prompt, a hit would save less time than a miss costs."""
MIN_CHARACTERS_FOR_REFERENCE = 2048
"""The same where the reference encodes, which is a hundred times slower."""
MAX_CHUNKS_PER_KEY = 4
_CHUNK_OVERHEAD_BYTES = 1536  # its key, at worst, and the objects that hold it


@dataclass(eq=False, slots=True)
class _Chunk:
    parent: _Chunk | None
    text: str
    following: str
    """The characters after it, on which the safety of its cut depends."""
    ids: Ids
    children: int = 0

    @property
    def nbytes(self) -> int:
        return sys.getsizeof(self.text) + self.ids.nbytes + _CHUNK_OVERHEAD_BYTES

    @property
    def key(self) -> tuple[_Chunk | None, str]:
        return self.parent, self.text[:KEY_CHARACTERS]


class Lookup(NamedTuple):
    """A prompt's ids are `known`, then those of each text in `missing`."""

    path: list[_Chunk]
    missing: list[str]
    following: list[str]
    """For each missing text but the last."""

    @property
    def known(self) -> list[Ids]:
        return [chunk.ids for chunk in self.path[1:]]


class PrefixCache:
    def __init__(self, max_bytes: int, min_characters: int) -> None:
        self.max_bytes, self.min_characters = max_bytes, min_characters
        renew_now_and_after_forks(self)

    def renew(self) -> None:
        self._lock = threading.Lock()
        self.reset()

    def reset(self) -> None:
        with self._lock:
            # One tree for each value of `split_special_tokens`, the only option that ids depend on.
            self._roots = [_Chunk(None, "", "", np.empty(0, np.int32)) for _ in (False, True)]
            self._by_key: dict[tuple[_Chunk | None, str], list[_Chunk]] = {}
            self._by_age: OrderedDict[_Chunk, None] = OrderedDict()
            self._counts = {"hits": 0, "misses": 0, "hit_characters": 0, "bytes": 0}

    def metrics(self) -> dict[str, int]:
        return dict(self._counts)

    def wants(self, text: str) -> bool:
        """A prompt that would take most of the cache would only push the others out."""
        return self.min_characters <= len(text) <= self.max_bytes // 4

    def look_up(self, text: str, split_special_tokens: bool, cuts: Cuts) -> Lookup:
        with self._lock:
            path, start = [self._roots[split_special_tokens]], 0
            while chunk := self._longest_child(path[-1], text, start):
                path.append(chunk)
                start += len(chunk.text) + cuts.gap
            self._touch(path)
            self._counts["hits" if start else "misses"] += 1
            self._counts["hit_characters"] += start

        missing, following = [], []
        size, last = FIRST_CHUNK_CHARACTERS, len(text) - FIRST_WINDOW
        target = start
        while last - start >= KEY_CHARACTERS and target < last:
            target = last if target + 2 * size > last else target + size
            size *= CHUNK_GROWTH
            if (cut := cuts.near(text, target)) is not None:
                missing.append(text[start:cut])
                following.append(text[cut : cut + LOOKAHEAD])
                start = cut + cuts.gap
        return Lookup(path, [*missing, text[start:]], following)

    def store(self, lookup: Lookup, ids: list[Ids], cuts: Cuts) -> None:
        """`ids` are those of `lookup.missing`."""
        path = list(lookup.path)
        with self._lock:
            if path[0] not in self._roots or not all(c in self._by_age for c in path[1:]):
                return  # evicted since the look-up
            for index, following in enumerate(lookup.following):
                text, chunk_ids = lookup.missing[index], ids[index].copy()
                while index == 0 and _absorbs(len(text), path[-1]):
                    earlier = path.pop()
                    self._remove(earlier)
                    text = earlier.text + " " * cuts.gap + text
                    chunk_ids = np.concatenate([earlier.ids, chunk_ids])
                path.append(self._add(_Chunk(path[-1], text, following, chunk_ids)))
            self._touch(path)
            while self._counts["bytes"] > self.max_bytes:
                self._remove(next(iter(self._by_age)))

    def _longest_child(self, parent: _Chunk, text: str, start: int) -> _Chunk | None:
        best = None
        for chunk in self._by_key.get((parent, text[start : start + KEY_CHARACTERS]), ()):
            if (
                (best is None or len(chunk.text) > len(best.text))
                and text.startswith(chunk.following, start + len(chunk.text))
                and _holds(text, start, chunk.text)
            ):
                best = chunk
        return best

    def _touch(self, path: list[_Chunk]) -> None:
        for chunk in path[:0:-1]:  # a parent last, so that it outlasts its children
            self._by_age.move_to_end(chunk)

    def _add(self, chunk: _Chunk) -> _Chunk:
        assert chunk.parent is not None
        if len(rivals := self._by_key.get(chunk.key, [])) == MAX_CHUNKS_PER_KEY:
            self._remove(min(rivals, key=lambda rival: rival.children))
        self._by_key.setdefault(chunk.key, []).append(chunk)
        self._by_age[chunk] = None
        self._counts["bytes"] += chunk.nbytes
        chunk.parent.children += 1
        return chunk

    def _remove(self, chunk: _Chunk) -> None:
        assert chunk.parent is not None
        self._by_key[key := chunk.key].remove(chunk)
        if not self._by_key[key]:
            del self._by_key[key]
        del self._by_age[chunk]
        self._counts["bytes"] -= chunk.nbytes
        chunk.parent.children -= 1


def _holds(text: str, start: int, part: str) -> bool:
    """`startswith` is a memcmp only if both strings have one width, and is slow otherwise."""
    if part.isascii() and not text.isascii():
        return text[start : start + len(part)] == part
    return text.startswith(part, start)


def _absorbs(characters: int, last: _Chunk) -> bool:
    return last.parent is not None and not last.children and len(last.text) <= characters
