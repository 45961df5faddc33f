"""The options of a call, and the one place that decides about BOS and EOS and puts them on.

A fast engine is handed the ids that were decided here, and writes them with the document's own, so
that they cost no second copy.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from raytok.data.rows import Offsets, Rows, Side
from raytok.errors import InputError, SettingsError
from raytok.loading.spec import Spec
from raytok.tokens import Ids

Span = tuple[int, int]
"""A start and a stop, in characters."""

CUTS_ADDED_TOKENS = "this truncation would cut the tokens that add_special_tokens adds"


class EncodeOptions(NamedTuple):
    before: tuple[int, ...] = ()
    """The ids to put before each document."""
    after: tuple[int, ...] = ()
    split_special_tokens: bool = False
    max_length: int | None = None
    """With `before` and `after`. The cascade truncates, so an engine always sees None."""
    truncation_side: Side = "right"
    own_bos: tuple[int, ...] = ()
    """Truncation can spare it if the ids begin with it, as a template's or a caller's own may."""

    @classmethod
    def of(
        cls,
        spec: Spec,
        add_special_tokens: bool = True,
        split_special_tokens: bool = False,
        max_length: int | None = None,
        truncation_side: Side = "right",
        *,
        ends: Sequence[int] = (),
    ) -> EncodeOptions:
        """A caller's options, checked. Each of `ends` follows any EOS, unless it is that one."""
        before, after = (spec.before, spec.after) if add_special_tokens else ((), ())
        for token_id in ends:
            after += (token_id,) * (after[-1:] != (token_id,))
        least = len(before) + len(after)
        if max_length is not None and not (
            np.issubdtype(type(max_length), np.integer) and max_length >= least
        ):
            raise SettingsError(
                f"max_length is {max_length!r}; expected None or a whole number of at least "
                f"{least}, the number of special tokens"
            )
        if truncation_side not in ("left", "right"):
            raise SettingsError(f"truncation_side is {truncation_side!r}; expected left or right")
        length = None if max_length is None else int(max_length)
        side: Side = "left" if truncation_side == "left" else "right"  # it may have been an enum
        own_bos = () if length is None else spec.before
        return cls(before, after, bool(split_special_tokens), length, side, own_bos)

    @property
    def bare(self) -> EncodeOptions:
        """For a part of a document: nothing is added to it, and nothing is dropped."""
        return _BARE[self.split_special_tokens]

    def between(self, opens_with_text: bool, closes_with_text: bool) -> EncodeOptions:
        """A caller's own ids bring their special tokens, so only an end that is text gets any."""
        before, after = self.before * opens_with_text, self.after * closes_with_text
        return self._replace(before=before, after=after)

    def finish(self, rows: Rows) -> Rows:
        """Truncate bare rows, and add the special tokens."""
        if self.max_length is not None:
            room = self.max_length - len(self.before) - len(self.after)
            rows = rows.truncate(room, self.truncation_side)
        return rows.frame(self.before, self.after)

    def join(self, parts: Sequence[Ids], spares_bos: bool, spared_ending: int = 0) -> Ids:
        """`finish`, for one document in parts. Truncation spares so many of its last ids."""
        if self.max_length is None:
            return np.concatenate([_array(self.before), *parts, _array(self.after)])
        options, own_bos, ids = (
            self,
            self.own_bos * spares_bos,
            np.concatenate([_array(()), *parts]),
        )
        fits = len(own_bos + self.after) <= self.max_length
        if own_bos and fits and not self.before and tuple(ids[: len(own_bos)]) == own_bos:
            options, ids = self._replace(before=own_bos), ids[len(own_bos) :]
        if spared_ending:
            ids, ending = ids[:-spared_ending], tuple(ids[-spared_ending:].tolist())
            options = options._replace(after=ending + self.after)
            if (least := len(options.before + options.after)) > self.max_length:
                raise InputError(
                    f"a chat cannot be cut to {self.max_length} ids, because its generation prompt "
                    f"and special tokens take {least}"
                )
        return options.finish(Rows.one(ids)).ids

    def inside_own(self, rows: Rows) -> tuple[Offsets, Offsets]:
        """Where each bare row starts and stops, without a BOS, EOS or EOD that its text has where
        these options put one."""
        return self._inside(rows.ids, rows.offsets[:-1], rows.offsets[1:])

    def doubles(self, framed: Rows) -> NDArray[np.bool_]:
        """Which finished rows have a special token twice, or nothing else."""
        starts, stops = framed.offsets[:-1] + len(self.before), framed.offsets[1:] - len(self.after)
        inner_starts, inner_stops = self._inside(framed.ids, starts, stops)
        return np.asarray((inner_starts > starts) | (inner_stops < stops) | (starts == stops))

    def _inside(self, ids: Ids, starts: Offsets, stops: Offsets) -> tuple[Offsets, Offsets]:
        for token in self.before * bool(len(ids)):
            starts = starts + ((starts < stops) & (ids.take(starts, mode="clip") == token))
        for token in self.after[::-1] * bool(len(ids)):
            stops = stops - ((starts < stops) & (ids.take(stops - 1, mode="clip") == token))
        return starts, stops

    def finish_labels(self, labels: Rows, ignored: int, learns_end: NDArray[np.bool_]) -> Rows:
        """`finish`. A BOS is never learned, and nor is the end of a row that was cut short."""
        before, after = ((ignored,) * len(ids) for ids in (self.before, self.after))
        finished = self._replace(before=before, after=after).finish(labels)
        has_its_end = ~self.would_cut(labels) | (self.truncation_side == "left")
        for distance, token_id in enumerate(reversed(self.after), 1):
            finished.ids[finished.offsets[1:][learns_end & has_its_end] - distance] = token_id
        return finished

    def would_cut(self, rows: Rows) -> NDArray[np.bool_]:
        lengths = np.diff(rows.offsets) + len(self.before + self.after)
        return lengths > (np.inf if self.max_length is None else self.max_length)


def as_vllm_truncates(
    options: EncodeOptions, length: int, side: Side | None
) -> tuple[tuple[int, ...], tuple[int, ...], EncodeOptions]:
    """With no side, it is the left, and the added tokens stay. A side cuts them too, so then they
    come apart from the options, to go before and after the prompt's parts."""
    options = options._replace(max_length=length, truncation_side=side or "left", own_bos=())
    if side:
        return options.before, options.after, options._replace(before=(), after=())
    if length < len(options.before + options.after):
        raise InputError(CUTS_ADDED_TOKENS)
    return (), (), options


def overrule_template(
    spec: Spec, spell: Callable[[int], str], text: str, learned: list[Span], is_whole: bool
) -> tuple[str, list[Span]]:
    """A rendered chat with one BOS or EOS if the caller asked for it, and none if against it."""
    wants_bos, wants_eos = spec.overrides
    if wants_bos is not None:
        bos = spec.named_tokens.get("bos_token") or "".join(map(spell, spec.before))
        before, text = len(text), bos * wants_bos + text.removeprefix(bos)
        learned = [(max(a + len(text) - before, 0), b + len(text) - before) for a, b in learned]
    if wants_eos is not None and is_whole:
        eos = spec.named_tokens.get("eos_token") or "".join(map(spell, spec.after))
        ending = text.rstrip()
        if not wants_eos:
            text = ending.removesuffix(eos) if eos and ending.endswith(eos) else text
            learned = [(a, min(b, len(text))) for a, b in learned]
        elif not ending.endswith(eos):
            is_learned = bool(learned) and learned[-1][1] >= len(ending)
            text, learned = text + eos, learned + [(len(text), len(text + eos))] * is_learned
    return text, learned


_BARE = {split: EncodeOptions(split_special_tokens=split) for split in (False, True)}


@lru_cache(64)
def _array(ids: tuple[int, ...]) -> Ids:
    return np.array(ids, np.int32)
