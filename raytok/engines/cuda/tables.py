"""Compiles a tokenizer to the arrays that the kernels read."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raytok.cache import Tables, under
from raytok.compiler import unicode
from raytok.compiler.automaton import compile_regex
from raytok.compiler.cut_rules import derive_cut_rules
from raytok.compiler.model import FALLBACK_TOKENS, Bpe, read_model
from raytok.compiler.normalization import normal_form, unstable_pairs
from raytok.compiler.pipeline import Normalize, describe
from raytok.engines.cuda import layout
from raytok.engines.cuda.hashing import pair_table, piece_table
from raytok.engines.cuda.steps import FindAdded, Pipeline, Split
from raytok.engines.native.spellings import decoder_tables
from raytok.errors import EngineError
from raytok.loading.byte_level import BYTE_CHARACTERS, bytes_of
from raytok.loading.reference import Reference

MAX_SPELLING_BYTES = 1023


def compile_tables(pipeline: Pipeline, reference: Reference) -> Tables:
    """The model's tables by name, and those of step `i` as `"i.name"`. Those under
    `"host"` stay there."""
    model = read_model(reference)
    assert isinstance(model, Bpe)
    if reference.id_limit >= (1 << layout.ID_BITS) - 1:
        raise EngineError(f"its ids need more than {layout.ID_BITS} bits")
    if len(model.merges) >= (1 << layout.RANK_BITS) - 1:
        raise EngineError(f"its merge ranks need more than {layout.RANK_BITS} bits")
    if not pipeline.byte_level and pipeline.space not in model.vocabulary:
        if pipeline.space != " ":
            raise EngineError(f"{pipeline.space} stands for a space but is not a token")
    elif pipeline.space != " " and model.ignores_merges:
        raise EngineError("it replaces spaces and also sets ignore_merges")

    tables = _alphabet(pipeline, model) | _merges(model)
    tables["entries"], tables["long_keys"] = piece_table(
        dict(_whole_pieces(pipeline, model, reference))
    )
    if not pipeline.byte_level and not model.ignores_merges:
        tables |= _joinable_pairs(model, pipeline.space)
    for index, step in enumerate(pipeline.steps):
        own = {}
        if isinstance(step, FindAdded):
            own = _added_tokens(step)
        elif isinstance(step, Normalize):
            own = _normal_form(step)
        elif isinstance(step, Split):
            own = _automaton(step)
        tables |= under(index, own)
    tables |= under("host.cuts", derive_cut_rules(describe(reference), model)[0].tables())
    with contextlib.suppress(EngineError):  # the CPU then decodes
        tables |= _spellings(decoder_tables(reference, model))
    return tables


def _spellings(decoder: Tables) -> Tables:
    """The CPU engine's own tables, if joining spellings and checking the whole gives its text."""
    entries = decoder["later.entries"]
    tags = entries[:, -1]
    is_empty = tags & (layout.SIZE_MASK | layout.SPELLED_ELSEWHERE | layout.NO_SPELLING) == 0
    if is_empty.any() and (tags & layout.FALLBACK_BYTE).any():
        raise EngineError("an empty token would end a run of bytes unseen")
    if (entries.view(np.uint32)[tags & layout.SPELLED_ELSEWHERE > 0, 1] > MAX_SPELLING_BYTES).any():
        raise EngineError("a job's bytes could not be counted in 32 bits")
    on_device = {name: table.reshape(-1) for name, table in decoder.items() if "." in name}
    return under("host.decoder", decoder) | on_device


def _alphabet(pipeline: Pipeline, model: Bpe) -> Tables:
    """The symbols that merges start from."""
    vocabulary = model.vocabulary
    byte_tokens = BYTE_CHARACTERS if pipeline.byte_level else FALLBACK_TOKENS
    byte_ids = np.array([vocabulary.get(token, layout.NONE) for token in byte_tokens], np.uint32)
    if pipeline.byte_level:
        return {"byte_ids": byte_ids}
    if not model.byte_fallback:
        byte_ids[:] = layout.NONE
    characters = model.characters
    point_ids = np.full(unicode.CODE_POINTS, layout.NONE, np.uint32)
    point_ids[unicode.points_of(characters)] = [vocabulary[c] for c in characters]
    point_ids[ord(" ")] = point_ids[ord(pipeline.space)]
    return {"byte_ids": byte_ids, "point_ids": point_ids}


def _merges(model: Bpe) -> Tables:
    ids = model.vocabulary
    # A pair that is listed twice has its later rank, as in the reference.
    ranks = {(ids[left], ids[right]): rank for rank, (left, right) in enumerate(model.merges)}
    return {
        "ranks": pair_table(list(ranks), list(ranks.values())),
        "merged_ids": np.array([ids[left + right] for left, right in model.merges], np.uint32),
    }


def _whole_pieces(
    pipeline: Pipeline, model: Bpe, reference: Reference
) -> Iterator[tuple[bytes, int]]:
    """The pieces that are one token, as they stand in the text."""
    if model.byte_fallback and not pipeline.byte_level:
        for byte, token in enumerate(FALLBACK_TOKENS[:0x80]):
            if token in model.vocabulary:
                yield bytes([byte]), model.vocabulary[token]  # unless a token replaces it below
    for token, token_id in model.vocabulary.items():
        if pipeline.byte_level:
            piece, reachable = bytes_of(token) or b"", True
        else:
            piece = token.replace(pipeline.space, " ").encode()
            reachable = pipeline.space == " " or " " not in token
        if not reachable or not 0 < len(piece) <= layout.MAX_PIECE_BYTES:
            continue
        if model.ignores_merges or reference.merge(token) == [token_id]:
            yield piece, token_id


def _joinable_pairs(model: Bpe, space: str) -> Tables:
    """A space, which the model spells as `space`, is listed under both spellings."""
    spellings = {} if space == " " else {" ": "", space: space + " "}
    respelled = [
        a + b
        for pair in map(unicode.text_of, model.joinable_pairs())
        for a in spellings.get(pair[0], pair[0])
        for b in spellings.get(pair[1], pair[1])
    ]
    pairs = unicode.points_of("".join(sorted(respelled))).reshape(-1, 2)
    is_ascii = (pairs < 0x80).all(axis=1)
    return {
        "ascii_pairs": _pair_bitmap(pairs[is_ascii], 0x80),
        "pairs": pair_table(pairs[~is_ascii]),
    }


def _added_tokens(step: FindAdded) -> Tables:
    edges: dict[tuple[int, int], int] = {}
    node_tokens = [layout.NONE]
    for token in step.tokens:
        node = 0
        for character in token.content:
            parent = node
            for byte in character.encode():
                if (node := edges.setdefault((node, byte), len(node_tokens))) == len(node_tokens):
                    node_tokens.append(layout.NONE)
            if character == step.space:
                edges[parent, ord(" ")] = node
        node_tokens[node] = (
            token.id
            | layout.SPECIAL * token.special
            | layout.LSTRIP * token.lstrip
            | layout.RSTRIP * token.rstrip
            | layout.SINGLE_WORD * token.single_word
        )
    if len(node_tokens) >= 1 << layout.ID_BITS:
        raise EngineError("its added tokens are too many or too long")

    leaving: defaultdict[int, list[int]] = defaultdict(list)
    for node, byte in edges:
        leaving[node].append(byte)
    inner_pairs = [(byte, then) for (_, byte), node in edges.items() for then in leaving[node]]
    tables: Tables = {
        "first_bytes": np.isin(np.arange(256), leaving[0]).astype(np.uint8),
        "inner_pairs": _pair_bitmap(inner_pairs, 256),
        "edges": pair_table(list(edges), list(edges.values())),
        "node_tokens": np.array(node_tokens, np.uint32),
    }
    traits = np.zeros(unicode.CODE_POINTS, np.uint8)
    if any(token.lstrip or token.rstrip for token in step.tokens):
        traits[unicode.whitespace()] |= layout.IS_SPACE
        tables["traits"] = traits
    if any(token.single_word for token in step.tokens):
        traits[unicode.members(unicode.WORD)] |= layout.IS_WORD
        tables["traits"] = traits
    traits[ord(" ")] = traits[ord(step.space)]
    return tables


def _normal_form(step: Normalize) -> Tables:
    form = normal_form(step.form)
    properties = form.order | layout.COMBINING * form.combining | layout.REPLACED * form.replaced
    return {
        "properties": properties.astype(np.uint8),
        "unstable_pairs": pair_table(unstable_pairs(step.form)),
    }


def _automaton(step: Split) -> Tables:
    automaton = compile_regex(step.pattern)
    class_count = automaton.matched.shape[1]
    if step.bytewise:
        byte_classes = automaton.classes[unicode.points_of(BYTE_CHARACTERS)]
    else:
        byte_classes = np.r_[automaton.classes[:0x80], np.full(0x80, layout.WIDE, np.uint8)]
        byte_classes[ord(" ")] = automaton.classes[ord(step.space)]
    transitions = automaton.next_state * class_count * 2 + automaton.matched
    class_bits = np.uint64(1) << np.arange(class_count, dtype=np.uint64)
    return {
        "transitions": transitions.astype(np.uint16).reshape(-1),
        "sync_pairs": (automaton.sync_pairs * class_bits).sum(axis=1),
        "byte_classes": byte_classes,
        "point_classes": automaton.classes,
    }


def _pair_bitmap(pairs: Any, size: int) -> NDArray[np.uint32]:
    flags = np.zeros((size, size), bool)
    flags[tuple(np.reshape(pairs, (-1, 2)).astype(np.intp).T)] = True
    return np.packbits(flags, bitorder="little").view(np.uint32)
