"""Makes requests of prompts. A giant one is made UTF-8 once, and its worker reads that in place."""

from typing import Any

import numpy as np

from raytok.chat.request import Chat
from raytok.core.prompt import Prompt
from raytok.data.documents import Documents, utf8_size
from raytok.engines.options import EncodeOptions
from raytok.pool.protocol import Request

GIANT_CHARACTERS = 512 * 1024
"""A longer prompt passes the prefix cache by, for which it would have to be made a string again."""
STEP_CHARACTERS = 64 * 1024
"""So many are converted at a time. They stay in the CPU's cache, and other threads get the GIL."""


def read_prompt(given: Any, options: EncodeOptions) -> Prompt:
    """As `Prompt.of`, but a giant text is left for `request_for` to check and to measure."""
    if type(given) is str and len(given) > GIANT_CHARACTERS:
        return Prompt((given,), options, len(given))
    return Prompt.of(given, options)


def request_for(prompt: Prompt | Chat) -> Request:
    match prompt:
        case Prompt((str(text),), options) if type(text) is str and len(text) > GIANT_CHARACTERS:
            document = _as_document(text)
            return Request("encode_giant", document, document.nbytes, options)
    return Request("encode", prompt, prompt.nbytes)


def _as_document(text: str) -> Documents:
    # Pages that are never written cost nothing.
    utf8, size = np.empty(len(text) * (1 if text.isascii() else 4), np.uint8), 0
    for start in range(0, len(text), STEP_CHARACTERS):
        try:
            step = np.frombuffer(text[start : start + STEP_CHARACTERS].encode(), np.uint8)
        except UnicodeEncodeError:
            utf8_size(text, "the prompt")  # raises, with the position in the whole
            raise
        utf8[size : size + len(step)] = step
        size += len(step)
    return Documents(utf8[:size], np.array([0, size]))
