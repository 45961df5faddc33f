"""A job's tasks, and which of them a free thread or worker starts next."""

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, cast

from raytok import options


@dataclass(frozen=True)
class Task:
    name: str
    run: Callable[[Any], Any]
    """It is given the worker's `Core`."""
    nbytes: int
    chain: Hashable
    """Tasks with the same chain are done fastest by one worker, in order."""
    following: "Callable[[], Task] | None" = None
    """In a stream, there is always one more, until one of them has found the end."""
    invites_help: bool = False
    """Whether another process would gain by reading the stream up to here for itself."""
    is_remote: bool = False

    def for_a_worker(self) -> Callable[[Any], Any]:
        """`run`, in a process whose messages must name options as this one's do."""
        return partial(_run_worded, options.wording, self.run)


def _run_worded(wording: options.Wording, run: Callable[[Any], Any], core: Any) -> Any:
    options.wording = wording
    return run(core)


class Streamed(NamedTuple):
    """What a stream's task returns."""

    stream: str
    number: int
    """Of the shard. Past the end, how many shards there were."""
    bytes_left: int
    result: Any
    """None past the end."""


class Backlog:
    """A slot stays with one chain, so that it reads on where it left off. With no chain left to
    begin, it takes the far half of the longest, or else joins a stream."""

    def __init__(self, tasks: Sequence[Task], on_one_machine: bool = False) -> None:
        """One machine gains nothing by dividing a remote chain, which it would download twice."""
        self._is_undivided = [on_one_machine and task.is_remote for task in tasks]
        self.tasks, self.firsts = list(tasks), list(range(len(tasks)))
        """Both grow with the streams. `firsts` has the index of each task's stream."""
        by_chain: dict[Hashable, deque[int]] = {}
        for index, task in enumerate(tasks):
            by_chain.setdefault(task.chain, deque()).append(index)
        self.size = len(tasks)
        """How many are known to be waiting."""
        self._unclaimed = deque(by_chain.values())
        self._claimed: dict[Hashable, deque[int]] = {}
        self._streams = {first: task for first, task in enumerate(tasks) if task.following}
        """The latest task of each that has not ended."""
        self._followed: dict[Hashable, int] = {}

    def __bool__(self) -> bool:
        return bool(self.size or self._streams)

    def take(self, slot: Hashable, joins_any: bool = False) -> int | None:
        if self._followed.get(slot) in self._streams:
            return self._follow(slot, self._followed[slot])
        if not self._claimed.get(slot):
            if self._unclaimed:
                self._claimed[slot] = self._unclaimed.popleft()
            elif longest := max(
                filter(self._may_divide, self._claimed.values()), key=len, default=None
            ):
                far_half = [longest.pop() for _ in range((len(longest) + 1) // 2)]
                self._claimed[slot] = deque(reversed(far_half))
            else:
                open_to_it = (n for n, t in self._streams.items() if joins_any or t.invites_help)
                first = min(open_to_it, key=[*self._followed.values()].count, default=None)
                return None if first is None else self._follow(slot, first)
        self.size -= 1
        self._followed[slot] = self.firsts[index := self._claimed[slot].popleft()]
        return index

    def _may_divide(self, chain: deque[int]) -> bool:
        return bool(chain) and not self._is_undivided[self.firsts[chain[0]]]

    def _follow(self, slot: Hashable, first: int) -> int:
        following = cast(Callable[[], Task], self._streams[first].following)
        self._streams[first], self._followed[slot] = following(), first
        self.tasks.append(self._streams[first])
        self.firsts.append(first)
        return len(self.tasks) - 1

    def finish(self, index: int, result: Any) -> int:
        """Returns the index under which to report the result."""
        if isinstance(result, Streamed) and result.result is None:
            self._streams.pop(self.firsts[index], None)
        return self.firsts[index]

    def put_back(self, index: int) -> None:
        self.size += 1
        self._unclaimed.appendleft(deque([index]))
