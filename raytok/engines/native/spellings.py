"""Compiles a decoder to the bytes of each token, and the little that is left to do afterwards."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from raytok.cache import Tables, under
from raytok.compiler.model import Model, Unigram
from raytok.engines.decoding import FALLBACK_TOKEN
from raytok.engines.native.arrays import joined, numbers, utf8
from raytok.errors import EngineError
from raytok.loading.byte_level import bytes_of
from raytok.loading.reference import Reference, clean_up, flatten

_INLINE_BYTES = 15
_ELSEWHERE, _SPECIAL, _FALLBACK, _UNKNOWN = 16, 32, 64, 128

Edit = Callable[[list[str], bool], list[str]]
"""What a decoder makes of each token, by whether that is the first of its text."""


def decoder_tables(reference: Reference, model: Model) -> Tables:
    """Or an `EngineError`, unless the decoders edit single tokens, then perhaps turn them to bytes,
    then perhaps join them and strip the start."""
    decoders = flatten(reference.layout["decoder"])
    edits: list[Edit] = [_spaced] if reference.layout["decoder"] is None else []
    while decoders and (edit := _edit(decoders[0])):
        edits.append(edit)
        del decoders[0]
    kinds = [decoder["type"] for decoder in decoders]
    to_bytes = kinds.pop(0) if kinds[:1] in (["ByteLevel"], ["ByteFallback"]) else None
    is_joined = to_bytes == "ByteLevel" or kinds[:1] == ["Fuse"]
    strip = {"content": " ", "start": 0}
    if is_joined and kinds[-1:] == ["Strip"] and not decoders[-1]["stop"]:
        strip = decoders[-1]
        del kinds[-1]
    if set(kinds) - {"Fuse"}:
        raise EngineError("its decoder is not supported")

    by_id = (
        dict(enumerate(model.tokens))
        if isinstance(model, Unigram)
        else dict(zip(model.vocabulary.values(), model.vocabulary, strict=True))
    )
    by_id |= {t["id"]: reference.token_text(t["id"]) for t in reference.layout["added_tokens"]}
    ids = np.fromiter(by_id, np.int64, len(by_id))
    later = first = list(by_id.values())
    for edit in edits:
        later, first = edit(later, False), edit(first, True)
    spell = partial(_spellings, ids=ids, to_bytes=to_bytes, reference=reference)
    return {
        **under("later", spell(later)),
        **under("first", spell(first) if first != later else {}),
        "skipped": np.array(reference.skipped_ids(), np.int32),
        "stripped": utf8(str(strip["content"])),
        **numbers(strip_count=min(int(str(strip["start"])), 2**32 - 1)),
    }


def _edit(decoder: dict[str, Any]) -> Edit | None:
    match decoder:
        case {"type": "Replace", "pattern": {"String": old}, "content": new} if old:
            return lambda tokens, _: [token.replace(old, new) for token in tokens]
        case {"type": "Metaspace", "replacement": mark, "prepend_scheme": scheme}:
            return lambda tokens, is_first: [
                token.replace(mark, "" if is_first and scheme != "never" else " ")
                for token in tokens
            ]
        case {"type": "WordPiece", "prefix": prefix, "cleanup": cleans}:
            return partial(_word_pieces, prefix=prefix, cleans=cleans)
    return None


def _spaced(tokens: list[str], is_first: bool) -> list[str]:
    return tokens if is_first else [" " + token for token in tokens]


def _word_pieces(tokens: list[str], is_first: bool, prefix: str, cleans: bool) -> list[str]:
    if not is_first:
        tokens = [t[len(prefix) :] if t.startswith(prefix) else " " + t for t in tokens]
    return clean_up(tokens) if cleans else tokens


def _spellings(
    tokens: list[str], ids: np.typing.NDArray[np.int64], to_bytes: str | None, reference: Reference
) -> Tables:
    tags = np.zeros(len(tokens), np.uint8)
    if to_bytes == "ByteLevel":
        spellings = [bytes_of(token) or token.encode() for token in tokens]
    else:
        spellings = [token.encode() for token in tokens]
    if to_bytes == "ByteFallback":
        for index, found in enumerate(map(FALLBACK_TOKEN.fullmatch, tokens)):
            if found:
                spellings[index], tags[index] = bytes([int(found[1], 16)]), _FALLBACK

    sizes = np.fromiter(map(len, spellings), np.int64, len(spellings))
    is_long = sizes > _INLINE_BYTES
    long_bytes, offsets = joined([spellings[index] for index in np.flatnonzero(is_long).tolist()])
    entries = np.array(spellings, "S16").view(np.uint8).reshape(-1, 16)
    entries.view(np.uint32)[is_long, :2] = np.column_stack([offsets[:-1], sizes[is_long]])
    entries[:, -1] = tags | np.where(is_long, _ELSEWHERE, sizes)

    table = np.zeros((reference.id_limit, 16), np.uint8)
    table[:, -1] = _UNKNOWN
    table[ids] = entries
    table[reference.skipped_ids(), -1] |= _SPECIAL
    return {"entries": table, "bytes": long_bytes}
