"""A call's arguments, checked in the caller's process and ready to be sent to a worker."""

from __future__ import annotations

import difflib
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from raytok.chat.plain import plain, text_bytes, with_schemas
from raytok.core.prefix_cache import MIN_PROMPT_CHARACTERS
from raytok.data.documents import utf8_size
from raytok.data.rows import Side
from raytok.engines.options import EncodeOptions
from raytok.errors import InputError, LoadError
from raytok.forks import lazy
from raytok.loading.spec import Spec
from raytok.tokens import Ids, as_ids

logger = logging.getLogger("raytok")

CALL_OVERHEAD_BYTES = 4096
"""What a waiting call counts for besides its text, so that tiny ones are bounded too."""
CHAT_OPTIONS = (
    *("messages", "tools", "add_generation_prompt", "sanitize_control_tokens"),
    *("continue_final_message", "chat_template", "add_special_tokens", "split_special_tokens"),
    *("max_length", "truncation_side"),
)
"""The arguments of `encode_chat` that are not just variables for the template."""

PrefixHashes = Sequence[tuple[int, int]]
"""Hashes of ever longer beginnings of a request, each with its size. They only guide routing."""

_HASHED_CHARACTERS = 256


class Prompt(NamedTuple):
    """Text to encode and ids to pass through, in any order."""

    parts: tuple[str | Ids, ...]
    options: EncodeOptions
    nbytes: int
    spares_bos: bool = True
    """Whether truncation keeps a BOS that the prompt's own ids begin with."""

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
        return self.spares_bos and not (self.parts and isinstance(self.parts[0], str))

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
    brings_own_bos: bool = True
    """If so, truncation keeps it."""

    @classmethod
    def of(
        cls,
        spec: Spec,
        /,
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
        copy = plain(variables | {"messages": messages, "tools": with_schemas(tools)})
        copy["messages"] = checked_messages(copy["messages"])
        field = "content" if continue_final_message is True else continue_final_message or None
        copy["add_generation_prompt"] = bool(add_generation_prompt) and not field
        options = EncodeOptions.of(spec, False, split_special_tokens, max_length, truncation_side)
        chat = cls(copy, chat_template, field, bool(sanitize_control_tokens), options)
        for name in filter(_resembled_option, variables):
            _warn_if_unread(name, chat.source(spec), spec.name)
        return chat

    @lazy
    def nbytes(self) -> int:
        """Measuring reads all the text, and raises if some cannot be written as UTF-8."""
        return text_bytes(self.variables)

    def sized(self, nbytes: int) -> Chat:
        """For a chat from a JSON document, whose size is near enough."""
        vars(self)["nbytes"] = nbytes
        return self

    def source(self, spec: Spec) -> str:
        return template_source(spec, self.template, self.variables["tools"] is not None)

    def prefix_hashes(self) -> PrefixHashes:
        marks, key, size, next_size = [], 0, 0, MIN_PROMPT_CHARACTERS
        for message in self.variables["messages"]:
            content = str(message.get("content"))
            key, size = hash((key, content[:_HASHED_CHARACTERS])), size + len(content)
            if size >= next_size:
                marks.append((key, size))
                next_size = size + size // 2
        return marks


def checked_messages(messages: Any) -> list[dict[str, Any]]:
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError(f"messages is {messages!r:.40}; expected a list of at least one")
    for index, message in enumerate(messages):
        if not isinstance(message, dict) or message.get("role") is None:
            raise InputError(f'messages[{index}] is {message!r:.40}, not a dict with a "role"')
    return list(messages)


def template_source(spec: Spec, wanted: str | None, has_tools: bool) -> str:
    """`wanted` is a template's name, or its text."""
    templates = spec.chat_templates
    if wanted is None:
        wanted = "tool_use" if has_tools and "tool_use" in templates else "default"
    if wanted in templates:
        return templates[wanted]
    if "{" in wanted:
        return wanted
    raise LoadError(
        f"{spec.name} has no chat template called {wanted!r} (it has {list(templates) or 'none'}); "
        "pass a name or a template's text as chat_template"
    )


@lru_cache(256)
def _resembled_option(name: str) -> str | None:
    return next(iter(difflib.get_close_matches(name, CHAT_OPTIONS, 1, 0.8)), None)


def _warn_if_unread(name: str, source: str, tokenizer_name: str) -> None:
    from raytok.chat.jinja.environment import variables_of  # Jinja is slow to import

    if name not in variables_of(source, tokenizer_name):
        logger.warning(
            f"the chat template never reads {name}; did you mean {_resembled_option(name)}?"
        )
