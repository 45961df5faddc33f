"""Every error that raytok raises on purpose."""


class RaytokError(Exception):
    """The base of raytok's errors. The message says what was wrong, where, and what to do."""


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
