"""A BPE model's vocabulary and merges."""

import json
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from raytok.compiler import unicode
from raytok.errors import EngineError
from raytok.spec.reference import Reference

FALLBACK_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]


@dataclass(frozen=True, eq=False)
class Model:
    vocabulary: dict[str, int]
    merges: list[list[str]]
    """Pairs of tokens, by rank."""
    byte_fallback: bool

    @classmethod
    def of(cls, reference: Reference) -> "Model":
        model = json.loads(reference.model_json)
        return cls(model["vocab"], model["merges"], model["byte_fallback"])

    def joinable_pairs(self, space: str) -> NDArray[np.uint32]:
        """The code points (x, y) that a merge can join. Between any others, a piece may be cut.

        A space, which the model spells as `space`, is listed under both spellings.
        """
        if self.byte_fallback:
            fallback = set(FALLBACK_TOKENS)
            if not fallback <= self.vocabulary.keys():
                raise EngineError("it has byte fallback, but not all 256 byte tokens")
            if any(left in fallback or right in fallback for left, right in self.merges):
                raise EngineError("one of its merges joins a byte fallback token")
        pairs = {left[-1:] + right[:1] for left, right in self.merges if left and right}
        if space != " ":
            spellings = {space: space + " ", " ": ""}
            pairs = {
                a + b for x, y in map(tuple, pairs)
                for a in spellings.get(x, x) for b in spellings.get(y, y)
            }  # fmt: skip
        return unicode.points_of("".join(sorted(pairs))).reshape(-1, 2)
