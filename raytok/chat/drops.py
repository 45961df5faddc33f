"""What a chat can lose on its way to ids, and the one place that decides whether it may."""

from collections.abc import Collection, Iterable
from enum import Enum, auto
from typing import Any, Literal, NamedTuple

from raytok.errors import InputError, SettingsError
from raytok.options import option

Kind = Literal["reasoning", "tools", "messages"]
DROPS: tuple[Kind, ...] = ("reasoning", "tools", "messages")
"""What a caller may allow to be left out. Calls and their results count as tools."""


class Cause(Enum):
    LEFT_OUT = auto()
    PRINTED = auto()
    """The template writes a list of parts as if it were data."""
    EARLIER = auto()
    """The reasoning of an earlier turn is left out, as templates do by design."""
    UNREADABLE = auto()
    """The chat itself is at fault, whatever the template."""


class Loss(NamedTuple):
    kind: Kind
    name: str
    """Says what is lost. If it is `UNREADABLE`, this is a whole sentence."""
    message: int | None = None
    """The index of the message that it is in."""
    cause: Cause = Cause.LEFT_OUT


class Policy(NamedTuple):
    """Which losses a caller accepts."""

    drop: Collection[str] = ()
    is_for_training: bool = False
    """A call or a turn that cannot be read must never be learned as an empty one."""

    def allows(self, loss: Loss) -> bool:
        return loss.cause is Cause.EARLIER or (self._may_drop(loss) and loss.kind in self.drop)

    def enforce(self, losses: Iterable[Loss], culprit: str) -> None:
        """Refuses the first loss that is not allowed. `culprit` names the template."""
        for loss in losses:
            if self.allows(loss):
                continue
            if not self._may_drop(loss):
                raise InputError(loss.name)
            allow = f"or allow that with {option('drop', [loss.kind])}"
            if loss.cause is Cause.UNREADABLE:
                raise InputError(f"{loss.name}; mend the chat, {allow}")
            raise InputError(
                f"{culprit} leaves out {loss.name}; mend the chat, use another template, {allow}"
            )

    def _may_drop(self, loss: Loss) -> bool:
        return not (self.is_for_training and loss.cause is Cause.UNREADABLE)


def checked_drops(given: Any) -> frozenset[str]:
    if given == ():
        return frozenset()
    names = given.split(",") if isinstance(given, str) else given or ()
    if not isinstance(names, Collection) or not all(name in DROPS for name in names):
        raise SettingsError(f"{option('drop')} is {given!r}; expected some of {', '.join(DROPS)}")
    return frozenset(names)
