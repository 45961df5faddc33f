"""The last step of a tokenizer: BPE, WordPiece or Unigram, which turns a piece into ids."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from raytok.compiler import unicode
from raytok.errors import EngineError
from raytok.loading.reference import Reference

ID_BITS = 21
"""Tables are indexed by id, and hold three ids in a word."""

FALLBACK_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]


@dataclass(frozen=True, eq=False)
class Bpe:
    vocabulary: dict[str, int]
    merges: list[list[str]]
    """Pairs of tokens, by rank."""
    byte_fallback: bool
    ignores_merges: bool
    """Whether a piece that is in the vocabulary is one token, whatever the merges say."""
    unknown: str | None
    fuses_unknown: bool

    @property
    def characters(self) -> str:
        """Those that have a token."""
        return "".join(token for token in self.vocabulary if len(token) == 1)

    @property
    def spells_any_byte(self) -> bool:
        return self.byte_fallback and all(token in self.vocabulary for token in FALLBACK_TOKENS)

    def joinable_pairs(self) -> unicode.Points:
        """The code points (x, y) that a merge can join."""
        pairs = {left[-1] + right[0] for left, right in self.merges if left and right}
        return unicode.points_of("".join(sorted(pairs))).reshape(-1, 2)


@dataclass(frozen=True, eq=False)
class WordPiece:
    vocabulary: dict[str, int]
    unknown: str
    prefix: str
    """Of the tokens that go on with a word."""
    max_word_characters: int


@dataclass(frozen=True, eq=False)
class Unigram:
    tokens: list[str]
    scores: np.typing.NDArray[np.float64]
    unknown_id: int | None
    byte_fallback: bool

    @property
    def vocabulary(self) -> dict[str, int]:
        """A token that is listed twice has its later id, as in the reference."""
        return {token: token_id for token_id, token in enumerate(self.tokens)}


Model = Bpe | WordPiece | Unigram


def read_model(reference: Reference) -> Model:
    """The model, or an `EngineError` if only `tokenizers` itself can run it."""
    if reference.id_limit >= (1 << ID_BITS) - 1:
        raise EngineError(f"its ids need more than {ID_BITS} bits")
    match model := reference.model():
        case {"type": "BPE"}:
            return _read_bpe(model)
        case {"type": "WordPiece", "continuing_subword_prefix": prefix}:
            return WordPiece(
                model["vocab"], model["unk_token"], prefix, model["max_input_chars_per_word"]
            )
        case {"type": "Unigram", "vocab": entries}:
            scores = np.array([score for _, score in entries], np.float64)
            tokens = [token for token, _ in entries]
            return Unigram(tokens, scores, model["unk_id"], model["byte_fallback"])
    raise EngineError(f"its model is {model['type']}, not BPE, WordPiece or Unigram")


def _read_bpe(model: dict[str, Any]) -> Bpe:
    for option in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model[option]:
            raise EngineError(f"its BPE model uses {option}")
    unknown, merges = model["unk_token"], model["merges"]
    stand_ins = {*FALLBACK_TOKENS * model["byte_fallback"], unknown} - {None}
    if stand_ins and not all(map(stand_ins.isdisjoint, merges)):
        raise EngineError("one of its merges joins the unknown token or a byte fallback token")
    flags = model["byte_fallback"], model["ignore_merges"]
    return Bpe(model["vocab"], merges, *flags, unknown, model["fuse_unk"])
