"""Writes a vocabulary of ranked byte strings, as tiktoken has them, as a `tokenizer.json`.

tiktoken joins the two neighbours whose bytes together have the lowest rank. `tokenizers` follows
a list of merges. Listing every way to make each token from two others, in the order of the tokens'
ranks, gives the same ids: a token's bytes always merge among themselves in one order, so only one
of its ways ever comes up, and the order among those does not matter.
"""

import json
import re
from dataclasses import dataclass

from raytok.errors import LoadError
from raytok.loading.byte_level import BYTE_CHARACTERS
from raytok.loading.reference import added_token, frame_processor, split_by_regex

_MAX_GAP = 1 << 16  # tables have room for every id up to the highest
_SPELLINGS = dict(enumerate(BYTE_CHARACTERS))
_ESCAPES_AND_CLASSES = re.compile(r"\\[pP]\{[^}]*\}|\\.|\[\^?(?:\\.|[^\]\\])*\]+")
_DISPUTED_SYNTAX = re.compile(r"[$^]|\}\+|\(\?[a-z]*[ms]")


@dataclass(frozen=True)
class Ranks:
    ids: dict[bytes, int]
    """A lower id merges first."""
    regex: str
    special_ids: dict[str, int]
    before: tuple[int, ...] = ()

    def to_json(self, name: str) -> str:
        """A job's manifest holds a hash of this text, so it must not change between releases."""
        vocabulary = {
            token.decode("latin-1").translate(_SPELLINGS): token_id
            for token, token_id in sorted(self.ids.items(), key=lambda entry: entry[1])
        }
        self._check(name, vocabulary)
        merges = [
            (token[:cut], token[cut:])
            for token in vocabulary
            for cut in range(1, len(token))
            if token[:cut] in vocabulary and token[cut:] in vocabulary
        ]
        split = {"pattern": {"Regex": self.regex}, "behavior": "Isolated", "invert": False}
        to_bytes = {"add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        steps = [{"type": "Split", **split}, {"type": "ByteLevel", **to_bytes}]
        # An added token keeps its id only if the model knows it too.
        model = {"vocab": vocabulary | self.special_ids, "merges": merges, "ignore_merges": True}
        content = {
            "added_tokens": [added_token(*entry) for entry in self.special_ids.items()],
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
            "post_processor": frame_processor(self.before, ()),
            "decoder": steps[-1],
            "model": {"type": "BPE", **model},
        }
        return json.dumps(content, ensure_ascii=False, separators=(",", ":"))

    def _check(self, name: str, vocabulary: dict[str, int]) -> None:
        if missing := [byte for byte in range(256) if bytes([byte]) not in self.ids]:
            raise LoadError(f"{name}: the byte {missing[0]:#04x} has no rank; is the file whole?")
        ids = [*vocabulary.values(), *self.special_ids.values()]
        if len(set(ids)) < len(ids):
            raise LoadError(f"{name}: two tokens share an id")
        if min(ids) < 0 or max(ids) > 2 * len(ids) + _MAX_GAP:
            raise LoadError(f"{name}: {len(ids)} tokens have ids from {min(ids)} to {max(ids)}")
        if found := _DISPUTED_SYNTAX.search(_ESCAPES_AND_CLASSES.sub("x", self.regex)):
            raise LoadError(
                f"{name}: tiktoken and tokenizers read {found[0]} in a regex differently; "
                r"write \A and \z for anchors, and no possessive counts or m and s flags"
            )
        for token in self.special_ids:
            if token in vocabulary or len(split_by_regex(self.regex, token)) == 1:
                raise LoadError(
                    f"{name}: the special token {token!r} could not be told from ordinary text; "
                    "give it a form such as <|name|>"
                )
