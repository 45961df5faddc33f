"""Turns generated ids into text as they arrive."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from raytok.arguments import IdsLike
from raytok.core.stops import Stops
from raytok.engines.decoding import Decoder
from raytok.engines.streams import WindowStream
from raytok.errors import InputError
from raytok.loading.reference import Reference
from raytok.tokens import MAX_ID, Ids, as_ids

_MAX_CHARACTER_BYTES = 4


class Streamer:
    """What `put` and `finish` return adds up to the text that the ids add to the prompt.

    Bytes that are not UTF-8 become U+FFFD. A token costs the same however many came before.
    """

    def __init__(
        self,
        decoder: Decoder,
        reference: Reference,
        prompt_ids: IdsLike,
        skip_special_tokens: bool,
        skip_unknown: bool,
        stop: str | Sequence[str] | None,
    ) -> None:
        self._stream, self._reference = decoder.stream(skip_special_tokens), reference
        self._skips_unknown, self._skipped = skip_unknown, set[int]()
        # The first sees skipped tokens too. The second sees a string that one of them is inside.
        self._stops = (
            [] if stop is None else [Stops(stop) for _ in range(1 + bool(skip_special_tokens))]
        )
        if self._stops and skip_special_tokens:
            self._skipped.update(decoder.skipped_ids.tolist())
        prompt = known_ids(prompt_ids, reference) if skip_unknown else as_ids(prompt_ids)
        if skip_special_tokens:
            prompt = prompt[~np.isin(prompt, decoder.skipped_ids)]
        if isinstance(self._stream, WindowStream):
            self._stream.begin_after(prompt)
        else:  # only an unfinished last character matters, and that the text has begun
            self._stream.put(prompt[-_MAX_CHARACTER_BYTES:])

    def put(self, ids: int | IdsLike) -> str:
        """The text that one id, or several, complete. An unknown id is refused with no effect."""
        if self._skipped:
            return self._put_each(ids)
        try:
            text = self._stream.put(ids)
        except InputError:
            if not self._skips_unknown:
                raise
            text = self._stream.put(known_ids(ids, self._reference))
        return self._until_a_stop(text) if self._stops else text

    def _put_each(self, ids: Any) -> str:
        if isinstance(ids, int) and ids not in self._skipped:
            with suppress(InputError):
                return self._until_a_stop(self._stream.put(ids))
        known = known_ids(ids, self._reference)
        if not self._skips_unknown:
            self._reference.check_ids(as_ids([ids] if isinstance(ids, int | np.integer) else ids))
        return "".join(
            self._until_a_stop(self._reference.token_text(token), is_shown=False)
            if token in self._skipped
            else self._until_a_stop(self._stream.put(token))
            for token in known.tolist()
        )

    def _until_a_stop(self, text: str, is_final: bool = False, is_shown: bool = True) -> str:
        if self.stopped:
            return ""
        for stops in self._stops:
            text = stops.put(text, is_final, is_shown)
            is_final, is_shown = is_final or bool(stops.found), True
        return text

    def finish(self) -> str:
        """What is left: text that was held back, and U+FFFD for an unfinished character."""
        return self._until_a_stop(self._stream.finish(), is_final=True)

    @property
    def stop_string(self) -> str | None:
        """The stop string that ended the text, or None."""
        return next((stops.found for stops in reversed(self._stops) if stops.found), None)

    @property
    def stopped(self) -> bool:
        """Whether a stop string has come. From then on, there is no more text."""
        return self.stop_string is not None


def known_ids(ids: Any, vocabulary: Reference) -> Ids:
    ids = [ids] if isinstance(ids, int | np.integer) else ids
    with suppress(ValueError):  # ragged
        if (given := np.asarray(ids)).ndim == 1 and given.dtype.kind in "iu":
            ids = given[(given >= 0) & (given <= MAX_ID)]  # as a label's -100 is not
    array = as_ids(ids)
    return array[vocabulary.knows(array)] if len(array) else array
