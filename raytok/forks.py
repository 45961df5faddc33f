"""What lets a forked child carry on, although a thread that it lacks may have held a lock."""

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, Generic, Protocol, TypeVar

T = TypeVar("T")


class lazy(Generic[T]):
    """`functools.cached_property` without the lock that it has in Python 3.11. Two threads may
    both compute the value; they then get the same one."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        value: T = vars(instance).setdefault(self._compute.__name__, self._compute(instance))
        return value


class Renewable(Protocol):
    def renew(self) -> None:
        """Make a new lock, and start afresh with what the old one guarded."""


_renewables: weakref.WeakSet[Renewable] = weakref.WeakSet()


def renew_now_and_after_forks(target: Renewable) -> None:
    target.renew()
    _renewables.add(target)


def _renew_all() -> None:
    for target in list(_renewables):
        target.renew()


os.register_at_fork(after_in_child=_renew_all)

importing = threading.RLock()
"""Held around an import that was put off. A fork waits for it, because a child would wait for ever
on a module that its parent had half imported."""
os.register_at_fork(
    before=importing.acquire, after_in_parent=importing.release, after_in_child=importing.release
)
