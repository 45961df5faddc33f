"""Turns generated ids into text as they arrive."""

import numpy as np

from raytok.arguments import IdsLike
from raytok.engines.decoding import Decoder
from raytok.tokens import as_ids

_MAX_CHARACTER_BYTES = 4


class Streamer:
    """What `put` and `finish` return adds up to the text that the ids add to the prompt.

    Bytes that are not UTF-8 become U+FFFD. A token costs the same however many came before.
    """

    def __init__(self, decoder: Decoder, prompt_ids: IdsLike, skip_special_tokens: bool) -> None:
        self._stream = decoder.stream(skip_special_tokens)
        # Of the prompt, only an unfinished last character matters, and that the text has begun.
        prompt = as_ids(prompt_ids)
        if skip_special_tokens:
            prompt = prompt[~np.isin(prompt, decoder.skipped_ids)]
        self.put(prompt[-_MAX_CHARACTER_BYTES:])

    def put(self, ids: int | IdsLike) -> str:
        """The text that one id, or several, complete. An unknown id is refused with no effect."""
        return self._stream.put(ids)

    def finish(self) -> str:
        """What is left: U+FFFD if the last character was never completed."""
        return self._stream.finish()
