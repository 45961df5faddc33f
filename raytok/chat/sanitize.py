"""Encodes control-token text inside messages as ordinary text.

Before rendering, the first character of each such token is swapped for a stand-in, so every
control token in the rendered text is the template's own. Around the stand-ins, between two safe
cuts, the text goes to a twin of the reference in which control tokens have secret names: the
template's are renamed to match, and the messages' are restored and match nothing.

Text can become a control id in other ways: the model's own vocabulary may spell the token, and a
normalizer may make it of other characters. The twin does neither. So the ids are checked, and a
chat that has any control id but the template's goes to the twin whole.
"""

import re
import secrets
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raytok.compiler.cuts import Cuts
from raytok.compiler.model import FALLBACK_TOKENS
from raytok.errors import InputError
from raytok.forks import lazy
from raytok.loading.reference import Reference
from raytok.tokens import Ids

# The end of the last private-use plane, which no font and no normalizer has a use for.
_LAST_STAND_IN = 0x10FFFD
# Templates compare these with constants, and no other text is joined to their end.
_NAME_FIELDS = ("role", "type")


class Sanitizer:
    def __init__(self, reference: Reference) -> None:
        self._reference = reference
        self._ids = {
            token["content"]: token["id"]
            for token in reference.layout["added_tokens"]
            # Some models keep runs of whitespace as added tokens. Those control nothing.
            if token["special"] or token["content"].replace("▁", " ").strip()
        }
        self._all_ids = np.array(list(self._ids.values()), np.int32)
        self._lengths = sorted({len(token) for token in self._ids}, reverse=True)
        self._beginnings = {token[:n] for token in self._ids for n in range(1, len(token))}
        firsts = sorted({token[0] for token in self._ids})
        self._stand_ins = {first: chr(_LAST_STAND_IN - i) for i, first in enumerate(firsts)}
        self._restore = str.maketrans({mask: first for first, mask in self._stand_ins.items()})
        self._first = re.compile("|".join(map(re.escape, firsts)) or "(?!)")
        self._stand_in = re.compile("|".join(self._stand_ins.values()) or "(?!)")

    def mask(self, value: Any, only_special: bool = False, field: str = "") -> Any:
        """A copy of a chat's variables with the control tokens masked, or only the special ones."""
        if isinstance(value, list | tuple):
            return type(value)(self.mask(item, only_special) for item in value)
        if isinstance(value, dict):
            return {
                self.mask(key, only_special, "type"): self.mask(item, only_special, key)
                for key, item in value.items()
            }
        if not isinstance(value, str):
            return value
        if reserved := self._stand_in.search(value):
            raise InputError(f"U+{ord(reserved[0]):X} cannot be in a chat that is sanitised")
        end = len(value.rstrip())

        def masked(first: re.Match[str]) -> str:
            # A token may also begin at the end of one text and be finished by the next.
            rest = value[first.start() : min(end, first.start() + self._lengths[0])]
            unfinished = field not in _NAME_FIELDS and rest in self._beginnings
            token = self._token_at(value, first.start())
            if unfinished or (token in self._special if only_special else token):
                return self._stand_ins[first[0]]
            return first[0]

        return self._first.sub(masked, value)

    def parts(self, masked: str, cuts: Cuts | None, split_special: bool) -> Iterator[str | Ids]:
        """Text that is safe to encode as it is, and ids for the rest, in order."""
        masked = self.unescaped(masked)
        places = [(found.start(), found.start()) for found in self._stand_in.finditer(masked)]
        if not places:
            yield masked
            return
        text = self.restored(masked)
        for (start, stop), odd in cuts.isolate(text, places) if cuts else [((0, len(text)), True)]:
            yield self._encode(masked[start:stop], split_special) if odd else text[start:stop]

    def checked(self, ids: Ids, masked: str, split_special: bool) -> Ids:
        """`ids`, which are those of `parts`, or better ones."""
        own = np.array([self._ids[token] for _, token in self._tokens(masked, split_special)])
        if self._has_only(own, ids):
            return ids
        if self._has_only(own, ids := self._encode(self.unescaped(masked), split_special)):
            return ids
        raise InputError(
            f"this chat cannot be sanitised: {self._reference.name} has no way to spell some of "
            "its text but as a control token"
        )

    def _has_only(self, own: Ids, ids: Ids) -> bool:
        found = ids[np.isin(ids, self._all_ids)]
        return np.array_equal(found, own) or np.array_equal(
            found[~np.isin(found, self._fallback_ids)], own[~np.isin(own, self._fallback_ids)]
        )

    def unescaped(self, masked: str) -> str:
        """Stand-ins are escaped by `tojson(ensure_ascii=true)`, and in a printed list or dict."""
        for stand_in in self._stand_ins.values():
            high, low = np.frombuffer(stand_in.encode("utf-16-le"), np.uint16)
            masked = masked.replace(f"\\u{high:x}\\u{low:x}", stand_in)
            masked = masked.replace(repr(stand_in)[1:-1], stand_in)
        return masked

    def _token_at(self, text: str, start: int) -> str | None:
        candidates = (text[start : start + length] for length in self._lengths)
        return next((token for token in candidates if token in self._ids), None)

    def _tokens(self, masked: str, split_special: bool) -> Iterator[tuple[int, str]]:
        """The template's own, each with its start."""
        done = 0
        for first in self._first.finditer(masked):
            token = first.start() >= done and self._token_at(masked, first.start())
            if token and not (split_special and token in self._special):
                yield first.start(), token
                done = first.start() + len(token)

    def restored(self, masked: str) -> str:
        return masked.translate(self._restore) if self._stand_in.search(masked) else masked

    def offsets(self, masked: str) -> NDArray[np.int64]:
        """Where each id of `encode` starts and stops in the text."""
        twin, names, _ = self._twin
        _, offsets = twin.encode_with_offsets(self._renamed(masked, False))
        here, there, growth = [0], [0], 0
        for start, token in self._tokens(masked, False):
            here += [start, start + len(token)]
            there += [start + growth, start + growth + len(names[token])]
            growth += len(names[token]) - len(token)
        places = np.interp(offsets, [*there, len(masked) + growth], [*here, len(masked)])
        return np.asarray(places.round(), np.int64).reshape(-1, 2)

    def _encode(self, masked: str, split_special: bool) -> Ids:
        twin, _, real_ids = self._twin
        [ids] = twin.encode([self._renamed(masked, split_special)])
        return np.array([real_ids.get(token_id, token_id) for token_id in ids], np.int32)

    def _renamed(self, masked: str, split_special: bool) -> str:
        """As the twin must see it."""
        names, pieces, done = self._twin[1], [], 0
        for start, token in self._tokens(masked, split_special):
            pieces += [masked[done:start], names[token]]
            done = start + len(token)
        return self.restored("".join([*pieces, masked[done:]]))

    @lazy
    def _special(self) -> set[str]:
        return {t["content"] for t in self._reference.layout["added_tokens"] if t["special"]}

    @lazy
    def _fallback_ids(self) -> list[int]:
        """The unknown token and byte tokens may be added tokens too, but they stand for text."""
        model = self._reference.written_model()
        tokens = [model.get("unk_token"), *(FALLBACK_TOKENS if model.get("byte_fallback") else ())]
        ids = [model.get("unk_id"), *map(self._ids.get, tokens)]
        return [token_id for token_id in ids if token_id is not None]

    @lazy
    def _twin(self) -> tuple[Reference, dict[str, str], dict[int, int]]:
        secret, added = secrets.token_hex(8), self._reference.layout["added_tokens"]
        names = {token: f"q{secret}n{token_id}q" for token, token_id in self._ids.items()}
        renamed = [t | {"content": names.get(t["content"], t["content"])} for t in added]
        # A single character has no other spelling: hidden, it would be lost.
        hidden = {i for token, i in self._ids.items() if len(token) > 1} - set(self._fallback_ids)
        twin, real_ids = self._reference.with_added_tokens(renamed, hidden)
        return twin, names, real_ids
