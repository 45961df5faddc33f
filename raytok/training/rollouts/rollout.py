"""`Rollout`: its ids, which of them are learned, and how it forks and travels."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raytok.arguments import IdsLike, Records
from raytok.chat.encoding import encode_unmeasured
from raytok.chat.media import checked_counts
from raytok.chat.plain import plain, text_bytes
from raytok.chat.request import Chat
from raytok.core.core import Core
from raytok.core.travel import Traveller
from raytok.errors import EngineError, InputError
from raytok.tokens import Ids, TokenIds, as_ids
from raytok.training.rollouts.turns import Turns
from raytok.training.stand_ins import Call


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
        return list(self._turns.stop_ids)

    def add_sampled(self, ids: IdsLike, message: Mapping[str, Any] | None = None) -> None:
        """Append these ids as they are, and mark them as learned. Padding after the turn's end is
        left out. A second call goes on with the same turn. `message` is the turn as you have parsed
        it; only the names and ids of its `tool_calls` are read."""
        more = as_ids(ids)
        self._turns.core.decoder.decode(more, False)  # refuses an unknown id
        if message is not None:
            self._calls = _calls_of(plain({"message": message})["message"])
        more = more[: len(more) - self._count_padding(more)]
        self._append(more, True)
        self._sampled += len(more)

    def _count_padding(self, more: Ids) -> int:
        """A sampler fills a batch's shorter rows with one id: the pad token, a stop token, or 0."""
        if not len(more):
            return 0
        stop_ids, filler = self._turns.stop_ids, int(more[-1])
        start = len(more) - 1
        while start and more[start - 1] == filler:
            start -= 1
        count = len(more) - start
        before = more[:start] if start else self._ids[self._size - self._sampled : self._size]
        is_a_pad = filler == self._turns.core.spec.pad_id
        if len(before) and int(before[-1]) in stop_ids:
            return count if is_a_pad or filler in (0, *stop_ids) or count > 1 else 0
        if filler in stop_ids:  # the first of them ends the turn
            return count - 1
        return count if is_a_pad else 0

    def add_messages(self, messages: Records, image_tokens: Sequence[int] | None = None) -> None:
        """Append the end of the sampled turn if it lacks one, these tool results or users' turns,
        and the next generation prompt. `image_tokens` is as in `encode_chat`, for their images."""
        if not self._sampled:
            raise InputError(
                "these messages follow no sampled turn; call add_sampled first, and give all the "
                "messages between two turns in one call"
            )
        given, counts = plain({"messages": messages})["messages"], checked_counts(image_tokens)
        read = self._turns.read(given, self._calls)
        sampled = self._ids[self._size - self._sampled : self._size]
        try:
            self._append(self._turns.ids_after(sampled, self._calls, read, counts), False)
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
