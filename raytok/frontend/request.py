"""A call's arguments, checked in the caller's process and ready to be sent to a worker."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from raytok.data.documents import utf8_size
from raytok.data.rows import Side
from raytok.engines.options import EncodeOptions
from raytok.errors import InputError
from raytok.frontend.prefix_cache import MIN_PROMPT_CHARACTERS
from raytok.loading.spec import Spec
from raytok.tokens import Ids, as_ids

CALL_OVERHEAD_BYTES = 4096
"""What a waiting call counts for besides its text, so that tiny ones are bounded too."""
MAX_NESTING = 64
MAX_CHAT_ITEMS = 500_000
"""In all the lists and dicts of a chat. A message with a role and a content makes three."""

PrefixHashes = Sequence[tuple[int, int]]
"""Hashes of ever longer beginnings of a request, each with its size. They only guide routing."""

_HASHED_CHARACTERS = 256


class Prompt(NamedTuple):
    """Text to encode and ids to pass through, in any order."""

    parts: tuple[str | Ids, ...]
    options: EncodeOptions
    nbytes: int

    @classmethod
    def of(cls, prompt: Any, options: EncodeOptions) -> Prompt:
        if isinstance(prompt, str):
            return cls((prompt,), options, utf8_size(prompt, "the prompt"))
        if isinstance(prompt, list | tuple):
            parts = tuple(_parts(prompt))
        elif hasattr(prompt, "__len__") and not isinstance(prompt, bytes | bytearray | Mapping):
            parts = (as_ids(prompt),)
        else:
            found = "null" if prompt is None else type(prompt).__name__
            raise InputError(f"the prompt is {found}; expected text, token ids or a list of both")
        options = options.between(*(bool(parts) and isinstance(parts[end], str) for end in (0, -1)))
        sizes = (utf8_size(p, "the prompt") if isinstance(p, str) else p.nbytes for p in parts)
        return cls(parts, options, sum(sizes))

    @property
    def brings_own_bos(self) -> bool:
        return not (self.parts and isinstance(self.parts[0], str))

    def prefix_hashes(self) -> PrefixHashes:
        text = self.parts[0] if self.parts and isinstance(self.parts[0], str) else ""
        marks, key, size = [], 0, MIN_PROMPT_CHARACTERS
        while size <= len(text):
            key = hash((key, text[size - _HASHED_CHARACTERS : size]))
            marks.append((key, size))
            size += size // 2
        return marks


def _parts(items: list[Any] | tuple[Any, ...]) -> Iterator[str | Ids]:
    index = 0
    for kind, group in groupby(items, type):
        run = list(group)
        if issubclass(kind, str):
            for offset, text in enumerate(run):
                utf8_size(text, f"item {index + offset} of the prompt")
            yield "".join(run)
        else:
            for offset, ids in enumerate([run] if np.issubdtype(kind, np.integer) else run):
                try:
                    yield as_ids(ids)
                except InputError as error:
                    raise InputError(f"item {index + offset} of the prompt: {error}") from None
        index += len(run)


@dataclass(frozen=True)
class Chat:
    """A conversation that has not been rendered yet."""

    variables: dict[str, Any]
    """All that the template gets from the caller, `messages` and `tools` included."""
    template: str | None
    continued_field: str | None
    sanitize: bool
    options: EncodeOptions
    nbytes: int

    brings_own_bos = True

    @classmethod
    def of(
        cls,
        spec: Spec,
        messages: Any,
        tools: Any = None,
        add_generation_prompt: bool = True,
        sanitize_control_tokens: bool = False,
        *,
        continue_final_message: bool | str = False,
        chat_template: str | None = None,
        split_special_tokens: bool = False,
        max_length: int | None = None,
        truncation_side: Side = "right",
        **variables: Any,
    ) -> Chat:
        tally = _Tally()
        given = variables | {"messages": messages, "tools": tools}
        plain = {name: _plain(value, name, tally) for name, value in given.items()}
        if not isinstance(plain["messages"], list) or not plain["messages"]:
            raise InputError(f"messages is {messages!r:.40}; expected a list of at least one")
        for index, message in enumerate(plain["messages"]):
            if not isinstance(message, dict) or "role" not in message:
                raise InputError(f'messages[{index}] is {message!r:.40}, not a dict with a "role"')
        field = "content" if continue_final_message is True else continue_final_message or None
        return cls(
            plain | {"add_generation_prompt": add_generation_prompt and not field},
            chat_template,
            field,
            bool(sanitize_control_tokens),
            EncodeOptions.of(spec, False, split_special_tokens, max_length, truncation_side),
            tally.nbytes,
        )

    def prefix_hashes(self) -> PrefixHashes:
        marks, key, size, next_size = [], 0, 0, MIN_PROMPT_CHARACTERS
        for message in self.variables["messages"]:
            content = str(message.get("content"))
            key, size = hash((key, content[:_HASHED_CHARACTERS])), size + len(content)
            if size >= next_size:
                marks.append((key, size))
                next_size = size + size // 2
        return marks


@dataclass
class _Tally:
    nbytes: int = 0
    items: int = 0


def _plain(value: Any, path: str, tally: _Tally, depth: int = 0) -> Any:
    """A copy made of JSON's types, so that a template can reach nothing else. Measures it too."""
    if isinstance(value, str):
        tally.nbytes += utf8_size(value, path)
        return value
    if value is None or isinstance(value, int | float):
        return value
    if depth > MAX_NESTING:
        raise InputError(f"{path:.60}... is nested more than {MAX_NESTING} deep")
    if isinstance(value, list | tuple | Mapping):
        tally.items += len(value)
        if tally.items > MAX_CHAT_ITEMS:
            raise InputError(f"the chat's lists and dicts have more than {MAX_CHAT_ITEMS} items")
    if isinstance(value, list | tuple):
        return [_plain(item, f"{path}[{i}]", tally, depth + 1) for i, item in enumerate(value)]
    if isinstance(value, Mapping):
        return {
            _plain(key, path, tally): _plain(item, f"{path}.{key}", tally, depth + 1)
            for key, item in value.items()
        }
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _plain(dataclasses.asdict(value), path, tally, depth)
    if hasattr(value, "model_dump"):  # Pydantic, as in the OpenAI client's replies
        return _plain(value.model_dump(), path, tally, depth)
    raise InputError(f"{path} is {type(value).__name__}; expected something that JSON can hold")
