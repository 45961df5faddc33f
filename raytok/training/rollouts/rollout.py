"""`Rollout`: its ids, which of them are learned, and how it forks and travels."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raytok.arguments import IdsLike, Records
from raytok.chat.encoding import encode_unmeasured
from raytok.chat.plain import plain, text_bytes
from raytok.chat.request import Chat, checked_messages
from raytok.core.core import Core
from raytok.core.travel import Traveller
from raytok.errors import EngineError, InputError
from raytok.tokens import Ids, TokenIds, as_ids
from raytok.training.rollouts.stand_ins import Call
from raytok.training.rollouts.turns import Turns


class Rollout:
    """A conversation whose sampled ids stay exactly as they were sampled.

    Make one with `Tokenizer.rollout`. It can be pickled, and is for one thread at a time.

    >>> from raytok import Tokenizer
    >>> tokenizer = Tokenizer.load("HuggingFaceTB/SmolLM2-135M-Instruct")
    >>> rollout = tokenizer.rollout([{"role": "system", "content": "Hi"}])
    >>> rollout.add_sampled([56, 89, *rollout.stop_ids])
    >>> rollout.add_messages([{"role": "user", "content": "Go"}])
    >>> tokenizer.decode(rollout.ids[10:]), int(rollout.loss_mask.sum())
    ('Hi<|im_end|>\\n<|im_start|>user\\nGo<|im_end|>\\n<|im_start|>assistant\\n', 3)
    """

    def __init__(self, core: Core, chat: Chat) -> None:
        ids = encode_unmeasured(core, chat)
        self._turns = Turns(core, chat)
        self._ids, self._mask, self._size = ids, np.zeros(len(ids), bool), len(ids)
        """The arrays may have room after `_size`. What is before it never changes."""
        self._sampled, self._calls = 0, list[Call]()
        """Of the turn that no message has followed yet."""

    @property
    def ids(self) -> TokenIds:
        """All of them so far. They are not copied, and later turns do not change them."""
        return TokenIds(self._ids[: self._size])

    @property
    def loss_mask(self) -> NDArray[np.bool_]:
        """A read-only array that is True for each id that was sampled."""
        (mask := self._mask[: self._size]).setflags(write=False)
        return mask

    @property
    def stop_ids(self) -> list[int]:
        """The ids at which the sampler should stop. Keep the one that it stops at."""
        return self._turns.stop_ids

    def add_sampled(self, ids: IdsLike, message: Mapping[str, Any] | None = None) -> None:
        """Append these ids as they are, and mark them as learned. A second call goes on with the
        same turn. `message` is the turn as you have parsed it; only the names and ids of its
        `tool_calls` are read."""
        self._turns.core.decoder.decode(more := as_ids(ids), False)  # refuses an unknown id
        self._calls = (
            self._calls if message is None else _calls_of(plain({"message": message})["message"])
        )
        self._append(more, True)
        self._sampled += len(more)

    def add_messages(self, messages: Records) -> None:
        """Append the end of the sampled turn if it lacks one, these tool results or users' turns,
        and the next generation prompt."""
        if not self._sampled:
            raise InputError(
                "these messages follow no sampled turn; call add_sampled first, and give all the "
                "messages between two turns in one call"
            )
        given = checked_messages(plain({"messages": messages})["messages"])
        for index, message in enumerate(given):
            if message["role"] == "assistant":
                raise InputError(
                    f"messages[{index}] is the assistant's; give its ids to add_sampled"
                )
        sampled = self._ids[self._size - self._sampled : self._size]
        try:
            self._append(self._turns.ids_after(sampled, self._calls, given), False)
        except (InputError, EngineError):
            text_bytes({"messages": given})  # raises again, with the name of the message
            raise
        self._sampled, self._calls = 0, []

    def fork(self) -> Rollout:
        """A branch that goes its own way from here. It shares the ids until it is added to."""
        return copy.copy(self)

    def __copy__(self) -> Rollout:
        branch = object.__new__(Rollout)
        vars(branch).update(self._state())
        return branch

    def __getstate__(self) -> dict[str, Any]:
        return self._state() | {"_turns": (Traveller(self._turns.core), self._turns.chat)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _turns=Turns(*state["_turns"]))

    def _state(self) -> dict[str, Any]:
        """With no room, so that whoever gets it writes to arrays of its own."""
        return vars(self) | {"_ids": self._ids[: self._size], "_mask": self._mask[: self._size]}

    def _append(self, ids: Ids, is_learned: bool) -> None:
        start, stop = self._size, self._size + len(ids)
        if stop > len(self._ids):
            self._ids, self._mask = (
                _grown(each[:start], 2 * stop) for each in (self._ids, self._mask)
            )
        if len(ids):
            self._ids[start:stop], self._mask[start:stop], self._size = ids, is_learned, stop

    def __repr__(self) -> str:
        return f"Rollout({self._size} ids, {self.loss_mask.sum()} learned)"


def _grown(values: NDArray[Any], size: int) -> NDArray[Any]:
    larger = np.empty(size, values.dtype)
    larger[: len(values)] = values
    return larger


def _calls_of(message: Any) -> list[Call]:
    try:
        return [
            Call(call.get("function", call)["name"] + "", call.get("id"))
            for call in message.get("tool_calls") or ()
        ]
    except (AttributeError, KeyError, TypeError):
        raise InputError(
            f"message is {message!r:.60}; expected a dict whose tool_calls each have a name"
        ) from None
