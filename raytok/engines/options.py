"""The options of a call, and the one place that decides about BOS and EOS and puts them on.

A fast engine is handed the ids that were decided here, and writes them with the document's own, so
that they cost no second copy.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from raytok.data.rows import Rows, Side
from raytok.errors import SettingsError
from raytok.loading.spec import Spec
from raytok.tokens import Ids


class EncodeOptions(NamedTuple):
    before: tuple[int, ...] = ()
    """The ids to put before each document."""
    after: tuple[int, ...] = ()
    split_special_tokens: bool = False
    max_length: int | None = None
    """With `before` and `after`. The cascade truncates, so an engine always sees None."""
    truncation_side: Side = "right"

    @classmethod
    def of(
        cls,
        spec: Spec,
        add_special_tokens: bool = True,
        split_special_tokens: bool = False,
        max_length: int | None = None,
        truncation_side: Side = "right",
        *,
        eod: tuple[int, ...] = (),
    ) -> EncodeOptions:
        """A caller's options, checked. `eod` ends every document, after any EOS."""
        before, after = (spec.before, spec.after + eod) if add_special_tokens else ((), eod)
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
        return cls(before, after, bool(split_special_tokens), length, side)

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

    def join(self, parts: Sequence[Ids], own_bos: tuple[int, ...] = ()) -> Ids:
        """`finish`, for one document in parts. Truncation spares an `own_bos` that starts it."""
        if self.max_length is None:
            return np.concatenate([_array(self.before), *parts, _array(self.after)])
        options, ids = self, np.concatenate([_array(()), *parts])
        fits = len(own_bos + self.after) <= self.max_length
        if own_bos and fits and tuple(ids[: len(own_bos)]) == own_bos:
            options, ids = self._replace(before=own_bos), ids[len(own_bos) :]
        return options.finish(Rows.one(ids)).ids


_BARE = {split: EncodeOptions(split_special_tokens=split) for split in (False, True)}


@lru_cache(64)
def _array(ids: tuple[int, ...]) -> Ids:
    return np.array(ids, np.int32)
