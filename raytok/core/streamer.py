"""Turns generated ids into text as they arrive."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from raytok.arguments import IdsLike
from raytok.core.stops import Stops
from raytok.engines.decoding import Decoder
from raytok.engines.streams import WindowStream
from raytok.errors import InputError
from raytok.loading.reference import Reference
from raytok.tokens import Ids, as_ids

_MAX_CHARACTER_BYTES = 4


class Streamer:
    """What `put` and `finish` return adds up to the text that the ids add to the prompt.

    Bytes that are not UTF-8 become U+FFFD. A token costs the same however many came before.
    """

    def __init__(
        self,
        decoder: Decoder,
        prompt_ids: IdsLike,
        skip_special_tokens: bool,
        stop: str | Sequence[str] | None = None,
        vocabulary: Reference | None = None,
    ) -> None:
        """Ids that `vocabulary` lacks are passed over. Without one, they are errors."""
        self._stream, self._vocabulary = decoder.stream(skip_special_tokens), vocabulary
        self._stops = None if stop is None else Stops(stop)
        prompt = known_ids(prompt_ids, vocabulary) if vocabulary else as_ids(prompt_ids)
        if skip_special_tokens:
            prompt = prompt[~np.isin(prompt, decoder.skipped_ids)]
        if isinstance(self._stream, WindowStream):
            self._stream.begin_after(prompt)
        else:  # only an unfinished last character matters, and that the text has begun
            self._stream.put(prompt[-_MAX_CHARACTER_BYTES:])

    def put(self, ids: int | IdsLike) -> str:
        """The text that one id, or several, complete. An unknown id is refused with no effect."""
        try:
            text = self._stream.put(ids)
        except InputError:
            if not self._vocabulary:
                raise
            text = self._stream.put(known_ids(ids, self._vocabulary))
        return self._stops.put(text) if self._stops else text

    def finish(self) -> str:
        """What is left: text that was held back, and U+FFFD for an unfinished character."""
        text = self._stream.finish()
        return self._stops.put(text, is_final=True) if self._stops else text

    @property
    def stopped(self) -> bool:
        """Whether a stop string has come. From then on, there is no more text."""
        return bool(self._stops and self._stops.found)


def known_ids(ids: Any, vocabulary: Reference) -> Ids:
    array = as_ids([ids] if isinstance(ids, int | np.integer) else ids)
    return array[vocabulary.knows(array)] if len(array) else array
