"""A job's tasks, and which of them a free thread or worker starts next."""

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast


@dataclass(frozen=True)
class Task:
    name: str
    run: Callable[[Any], Any]
    """It is given the worker's `Core`."""
    nbytes: int = 0
    chain: Hashable = None
    """Tasks that have the same chain are done fastest by one worker, in order."""
    following: "Callable[[], Task] | None" = None
    """Makes a stream's next task. There is always one more, until one has found the end."""
    invites_help: bool = False
    """Whether another process would gain by reading the stream up to here for itself."""
    is_remote: bool = False


class Streamed(NamedTuple):
    """What a stream's task returns."""

    result: Any
    bytes_left: int
    is_end: bool = False


class Backlog:
    """Hands tasks to *slots*, each of which runs one at a time.

    A slot stays with one chain or stream, so that it reads on where it left off. When no chain is
    left to begin, it takes the far half of the longest, or else joins a stream.
    """

    def __init__(self, tasks: Sequence[Task], on_one_machine: bool = False) -> None:
        self.tasks = list(tasks)
        """It grows with each following task of a stream."""
        self.firsts = list(range(len(tasks)))
        """For each task, the index of its stream's first task, or else its own."""
        self.size = len(tasks)
        """How many tasks are known to be waiting."""
        self._on_one_machine = on_one_machine
        chains: dict[Hashable, deque[int]] = {}
        for index, task in enumerate(tasks):
            chains.setdefault(index if task.chain is None else task.chain, deque()).append(index)
        self._unclaimed = deque(chains.values())
        self._claimed: dict[Hashable, deque[int]] = {}
        self._streams = {first: task for first, task in enumerate(tasks) if task.following}
        """The latest task of each stream that has not ended."""
        self._followed: dict[Hashable, int] = {}

    def __bool__(self) -> bool:
        return bool(self.size or self._streams)

    def take(self, slot: Hashable, joins_any: bool = False) -> int | None:
        """Returns the index of the slot's next task, if there is one for it."""
        if self._followed.get(slot) in self._streams:
            return self._follow(slot, self._followed[slot])
        if not self._claimed.get(slot):
            self._claimed[slot] = self._unclaimed.popleft() if self._unclaimed else self._steal()
        if not self._claimed[slot]:
            return self._join_a_stream(slot, joins_any)
        index = self._claimed[slot].popleft()
        self._followed[slot] = self.firsts[index]
        self.size -= 1
        return index

    def _steal(self) -> deque[int]:
        longest = max(filter(self._may_divide, self._claimed.values()), key=len, default=deque())
        far_half = [longest.pop() for _ in range((len(longest) + 1) // 2)]
        return deque(reversed(far_half))

    def _may_divide(self, chain: deque[int]) -> bool:
        """One machine gains nothing by dividing a remote chain, which it would download twice."""
        return bool(chain) and not (self._on_one_machine and self.tasks[chain[0]].is_remote)

    def _join_a_stream(self, slot: Hashable, joins_any: bool) -> int | None:
        streams = [first for first, task in self._streams.items() if joins_any or task.invites_help]
        if not streams:
            return None
        followed = list(self._followed.values())
        return self._follow(slot, min(streams, key=followed.count))

    def _follow(self, slot: Hashable, first: int) -> int:
        task = cast(Callable[[], Task], self._streams[first].following)()
        self._streams[first], self._followed[slot] = task, first
        self.tasks.append(task)
        self.firsts.append(first)
        return len(self.tasks) - 1

    def finish(self, index: int, result: Any) -> int:
        """Returns the index under which to report the result."""
        if isinstance(result, Streamed) and result.is_end:
            self._streams.pop(self.firsts[index], None)
        return self.firsts[index]

    def put_back(self, index: int) -> None:
        self.size += 1
        self._unclaimed.appendleft(deque([index]))
