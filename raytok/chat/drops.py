"""What a caller may allow a template to leave out of a chat."""

from collections.abc import Collection
from typing import Any, NamedTuple

from raytok.errors import InputError, SettingsError
from raytok.options import option

DROPS = ("reasoning", "tools", "messages")
"""What a caller may allow to be left out. Calls and their results count as tools."""


class Loss(NamedTuple):
    kind: str
    message: int | None
    """Its index."""
    name: str


def checked_drops(given: Any) -> frozenset[str]:
    if given == ():
        return frozenset()
    names = given.split(",") if isinstance(given, str) else given or ()
    if not isinstance(names, Collection) or not all(name in DROPS for name in names):
        raise SettingsError(f"{option('drop')} is {given!r}; expected some of {', '.join(DROPS)}")
    return frozenset(names)


def refusal(template_name: str, loss: Loss) -> InputError:
    allows = option("drop", [loss.kind])
    return InputError(
        f"{template_name} leaves out {loss.name}; mend the chat, use another template, "
        f"or allow that with {allows}"
    )
