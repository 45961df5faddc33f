"""Derives safe cuts: positions where encoding the two sides apart gives the ids of the whole.

Whether a cut is safe is decided from the character before it (x) and the one after it (y), so it
stays safe whatever is later added to either side. The derivation runs backwards. The model allows
some pairs. Each earlier step keeps the pairs at which it does the same to the two sides as to the
whole, and that it either turns into an allowed pair or is sure to split at.

A prefix that every segment gets would rule out all cuts. If it is a space, a cut can leave out a
space for the right side to get back. That is a *gap*, and the character after it (z) matters too.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from raytok.cache import Tables, under
from raytok.compiler import pipeline, unicode
from raytok.compiler.automaton import compile_regex
from raytok.compiler.model import Bpe, Model
from raytok.compiler.normalization import UNKNOWN, character_map, normal_form
from raytok.compiler.pairs import NO_PAIRS, Pairs
from raytok.compiler.pipeline import Step
from raytok.compiler.precompiled import graphemes, read_charsmap
from raytok.compiler.unicode import CODE_POINTS, CharacterSet, Points, points_of, set_of
from raytok.loading.byte_level import BYTE_CHARACTERS


@dataclass(frozen=True, eq=False)
class CutRule:
    """Where text may be cut, at some point of the pipeline."""

    pairs: Pairs
    after_gap: CharacterSet | None = None
    """What z may be, if there is a gap."""
    openers: str = ""
    """If a later step treats the start of a document apart: the only characters that y may be,
    because they make no difference there."""

    def tables(self) -> Tables:
        after_gap = np.ones(CODE_POINTS, bool) if self.after_gap is None else self.after_gap
        return {
            **under("left", unicode.point_table(self.pairs.left.by_point())),
            **under("right", unicode.point_table(self.pairs.right.by_point())),
            "pairs": self.pairs.table,
            "width": np.array(self.pairs.table.shape[1:], np.uint32),
            "gap": np.array([self.after_gap is not None], np.uint32),
            **under("after_gap", unicode.point_table(after_gap)),
        }


def derive_cut_rules(steps: Sequence[Step], model: Model) -> list[CutRule]:
    """The rule before each step, and before the model. The first is for documents."""
    # Inside the pieces of a byte-level split there are few more cuts, and no need for them.
    is_split = pipeline.SpellBytes() in steps and any(isinstance(s, pipeline.Split) for s in steps)
    rules = [CutRule(NO_PAIRS if is_split else _inside_pieces(model))]
    for step in reversed(steps):
        rules.append(_before(step, rules[-1]))
    return rules[::-1]


def _inside_pieces(model: Model) -> Pairs:
    """WordPiece gives up on a whole word, and Unigram's sums round by what came before."""
    if not isinstance(model, Bpe) or model.ignores_merges:
        return NO_PAIRS
    apart = Pairs.other_than(model.joinable_pairs())
    if model.spells_any_byte:
        return apart
    known = set_of(model.characters)  # the others are dropped, or fused into one token
    return apart & Pairs.of(known, known)


def _before(step: Step, rule: CutRule) -> CutRule:
    if isinstance(step, pipeline.FindAdded):
        return _before_added_tokens(step, rule)
    if rule.after_gap is not None:
        if not isinstance(step, pipeline.Normalize):
            return CutRule(NO_PAIRS)
        rule = replace(rule, after_gap=rule.after_gap & normal_form(step.form).opening)

    pairs, only_alone = rule.pairs, bool(rule.openers)
    match step:
        case pipeline.Split():
            pairs = _before_split(step, pairs)
        case pipeline.Prefix(text, unless, first_only):
            pairs &= Pairs.of(y=set_of(unless or " " * (text == " ")))
            after_gap = None if unless else np.ones(CODE_POINTS, bool)
            return CutRule(pairs, after_gap, unless * first_only)
        case _ if not pairs:
            pass
        case pipeline.Normalize(form):
            pairs = _before_normal_form(form, pairs, only_alone)
        case pipeline.MapCharacters(normalizer, arguments):
            images = character_map(normalizer, *arguments)
            pairs = pairs.before([images.lasts()], [images.firsts(only_alone)])
        case pipeline.Precompiled(charsmap):
            pairs = _before_precompiled(charsmap, pairs, only_alone)
        case pipeline.Strip(left, right):
            visible = ~unicode.whitespace()
            pairs &= Pairs.of(visible if right else None, visible if left else None)
        case pipeline.Replace():
            pairs = _before_replace(step, pairs, only_alone)
        case pipeline.SpellBytes():
            pairs = _before_bytes(pairs)
    if rule.openers and isinstance(step, pipeline.Split):
        pairs &= Pairs.of(y=set_of(rule.openers))
    return replace(rule, pairs=pairs)


def _before_added_tokens(step: pipeline.FindAdded, rule: CutRule) -> CutRule:
    """Keep cuts out of tokens, and away from what they strip or look at."""
    has_gap, tokens = rule.after_gap is not None, step.tokens
    inner = "".join({x + y for token in tokens for x, y in pairwise(token.content)})
    not_x = set_of("".join(t.content[-1] for t in tokens if t.rstrip or t.single_word or has_gap))
    not_y = set_of("".join(t.content[0] for t in tokens if t.single_word or has_gap))
    # A token there would be found before the space comes back.
    not_z = set_of("".join(token.content[0] for token in tokens))
    if any(token.lstrip or token.rstrip for token in tokens):
        not_x |= unicode.whitespace()
        not_z |= unicode.whitespace()
    pairs = rule.pairs & Pairs.other_than(points_of(inner).reshape(-1, 2))
    after_gap = None if rule.after_gap is None else rule.after_gap & ~not_z
    return replace(rule, pairs=pairs & Pairs.of(~not_x, ~not_y), after_gap=after_gap)


def _before_split(step: pipeline.Split, pairs: Pairs) -> Pairs:
    automaton = compile_regex(step.pattern)
    matches = automaton.opens_match
    splits = (matches & step.cut_after)[:, None] | (matches & step.cut_before)
    indifferent = Pairs.by_class(automaton.classes, automaton.cuttable_pairs)
    return indifferent & (pairs | Pairs.by_class(automaton.classes, splits))


def _before_replace(step: pipeline.Replace, pairs: Pairs, only_alone: bool) -> Pairs:
    automaton, content = compile_regex(step.pattern), step.content
    always, never = (f[automaton.classes] for f in (automaton.opens_match, automaton.never_matched))
    last = ord(content[-1]) if content else UNKNOWN
    first = ord(content[0]) if len(content) == 1 or (content and not only_alone) else UNKNOWN
    lasts, firsts = (
        [np.where(replaced, np.uint32(end), _every_point()) for replaced in (always, ~never)]
        for end in (last, first)
    )
    return pairs.before(lasts, firsts) & Pairs.by_class(automaton.classes, automaton.cuttable_pairs)


def _before_normal_form(name: str, pairs: Pairs, only_alone: bool) -> Pairs:
    form = normal_form(name)
    lasts = np.where(form.inert, _every_point(), UNKNOWN)
    firsts = form.decompositions.firsts(only_alone)
    firsts[np.isin(firsts, form.compositions[:, 0], kind="table")] = UNKNOWN
    return pairs.before([lasts], [firsts]) & Pairs.of(y=form.opening)


def _before_precompiled(charsmap: bytes, pairs: Pairs, only_alone: bool) -> Pairs:
    """Only at the end of a grapheme. Any rule that joins other characters than these needs both
    to be beyond ASCII."""
    trie, rules = read_charsmap(charsmap), graphemes()
    lasts, firsts, alone = trie.ends()
    firsts[(trie.starts_key & (trie.values < 0)) | (only_alone & ~alone)] = UNKNOWN
    # A short grapheme may be replaced by way of its first character.
    feed, carriage_return = ord("\n"), ord("\r")
    if trie.starts_key[carriage_return] and (
        trie.values[carriage_return] < 0 or lasts[carriage_return] != lasts[feed]
    ):
        lasts[feed] = UNKNOWN
    lasts[slice(None) if (trie.starts_key & rules.prepends).any() else rules.extends] = UNKNOWN
    is_ascii = _every_point() < 0x80
    return (
        pairs.before([lasts], [firsts])
        & Pairs.of(~rules.prepends & ~set_of("\r"), ~rules.extends)
        & (Pairs.of(x=is_ascii) | Pairs.of(y=is_ascii))
    )


def _before_bytes(pairs: Pairs) -> Pairs:
    points, spellings = _every_point(), points_of(BYTE_CHARACTERS)
    tails = np.where(points < 0x80, points, 0x80 | points & 0x3F)
    return pairs.before([spellings[tails]], [spellings[unicode.lead_bytes(points)]])


def _every_point() -> Points:
    return np.arange(CODE_POINTS, dtype=np.uint32)
