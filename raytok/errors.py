"""Every error that raytok raises on purpose.

A message may name an option, which is a keyword in Python and a flag of a command. The code that
raises, perhaps on a worker, does not know who will read it. So the message holds both spellings,
and whoever shows it chooses one.
"""

import re

# Unicode sets these three code points aside for a program's own use.
_SPELLINGS = re.compile("\ufdd0([^\ufdd0]*?)\ufdd1([^\ufdd0]*?)\ufdd2")


def both_spellings(keyword: str, flag: str) -> str:
    return f"\ufdd0{keyword}\ufdd1{flag}\ufdd2"


def as_keywords(message: str) -> str:
    return _SPELLINGS.sub(r"\1", message)


def as_flags(message: str) -> str:
    return _SPELLINGS.sub(r"\2", message)


def message_of(error: BaseException) -> str:
    """Returns an error's text with both spellings, for another message to quote."""
    return getattr(error, "_message", None) or str(error)


class RaytokError(Exception):
    """The base of raytok's errors. The message says what was wrong, where, and what to do."""

    def __init__(self, message: str = "") -> None:
        super().__init__(as_keywords(message))
        self._message = message


class SettingsError(RaytokError, ValueError):
    """A setting or an option has an unknown name or an unusable value."""


class LoadError(RaytokError):
    """A tokenizer's files are missing, broken or of an unsupported kind."""


class InputError(RaytokError, ValueError, TypeError):
    """Text or ids that cannot be encoded or decoded. The message names the item and position."""


class EngineError(RaytokError):
    """An engine cannot serve this tokenizer, or no engine could encode a document."""


class DatasetError(RaytokError):
    """A dataset cannot be read, or its output folder cannot be written."""


class PoolError(RaytokError):
    """The pool cannot start, or cannot take a request."""


class Overloaded(PoolError):
    """Too much is waiting for the pool. The same request may succeed later."""


class Cancelled(PoolError):
    """The request was cancelled before it was encoded."""
