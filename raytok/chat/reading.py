"""Reads messages of any accepted form into the one form of `message.py`.

Requests, rollouts and training rows all begin here. Reading leaves nothing out: what it cannot read
is a `Loss`, and a key that it does not know stays in the message, where the audit looks for it.
"""

from collections.abc import Sequence
from typing import Any, cast

from raytok.chat.calls import check_results, read_calls
from raytok.chat.drops import Cause, Loss
from raytok.chat.habits import Habits
from raytok.chat.keys import KNOWN_KEYS, is_a_learning_mark, said_by_other_keys
from raytok.chat.message import (
    REASONING_FIELDS,
    TEXT_TYPES,
    TOOL_ROLES,
    Call,
    Message,
    Messages,
    is_parts,
)
from raytok.errors import InputError

_USUAL_ROLES = ("user", "assistant", "system", "tool", "developer")
_ROLES = {
    **{role: role for role in (*_USUAL_ROLES, *TOOL_ROLES)},
    "human": "user",
    "gpt": "assistant",
    "tool_response": "tool",
}
_CALL_ROLES = ("function_call", "tool_call")
"""In ShareGPT's form and in ms-swift's, a call is a message whose text is the call's JSON."""
_TEXT_KEYS = ("text", "thinking", "value", "content")
_OTHER_CONTENT = ("tool_calls", "function_call", *REASONING_FIELDS)


def read_chat(
    given: Any,
    habits: Habits,
    *,
    earlier_calls: Sequence[Call] = (),
    is_for_vllm: bool = False,
) -> tuple[Messages, list[Loss]]:
    """`earlier_calls` are those of an answer that comes before these messages.

    vLLM knows no older form of a call, and gives every template the arguments as an object.
    """
    require_messages(given)
    reader = None
    messages: list[Any] = []
    for index, message in enumerate(given):
        if (
            type(message) is dict
            and len(message) == 2
            and type(message.get("content")) is str
            and message.get("role") in _USUAL_ROLES
        ):
            messages.append(message)
        else:
            reader = reader or _Reader(messages, habits, is_for_vllm)
            reader.read(message, index)
    if reader is None:
        return messages, []
    if reader.has_results:
        reader.losses += check_results(reader.messages, earlier_calls, habits)
    return reader.messages, reader.losses


def require_messages(given: Any) -> None:
    if not isinstance(given, list | tuple) or not given:
        raise InputError(f"messages is {given!r:.40}; expected a list of at least one")


def role_of(message: Any, index: int = 0) -> str:
    """Returns the role as it was written, in any of the forms."""
    if type(message) is dict:
        role = message.get("role", message.get("from")) or _with_usual_keys(message).get("role")
        if type(role) is str:
            return role
    raise InputError(f'messages[{index}] is {message!r:.40}, not a dict with a "role"')


def usual_role(role: str) -> str:
    return _ROLES.get(role) or _ROLES.get(role.strip().lower(), role)


class _Reader:
    """Reads each message that is more than a usual role and a text, and adds it to `messages`."""

    def __init__(self, messages: list[Any], habits: Habits, is_for_vllm: bool) -> None:
        self.messages, self._habits, self._is_for_vllm = messages, habits, is_for_vllm
        self.losses: list[Loss] = []
        self.has_results = False
        """Whether some result may say which call it is of."""

    def read(self, message: Any, index: int) -> None:
        """Leaves the message itself as it is, and copies it only if it must change."""
        if (
            type(message) is not dict
            or type(message.get("role")) is not str
            or "content" not in message
        ):
            role_of(message, index)
            message = _with_usual_keys(message)
        if None in message.values():  # Parquet rows and SDK objects are full of them
            message = {k: v for k, v in message.items() if v is not None or k == "content"}
        role = message["role"]
        if role not in _USUAL_ROLES and role not in self._habits.named_roles:
            if role.strip().lower() in _CALL_ROLES:
                self._read_call_message(message, index)
                return
            role = self._known_role(role)
            message = message | {"role": role}

        if "tool_calls" in message or "function_call" in message:
            message = self._with_calls(message, index)
        elif role in TOOL_ROLES:
            self.has_results = True
        if type(message.get("content")) is not str or "refusal" in message:
            message = self._with_content(message, index)
        self.messages.append(message)

    def _known_role(self, written: str) -> str:
        role = usual_role(written)
        return "tool" if role in TOOL_ROLES and role not in self._habits.tool_roles else role

    def _with_content(self, given: dict[str, Any], index: int) -> dict[str, Any]:
        message = dict(given)
        role, content = message["role"], message.get("content")
        if content:
            if is_parts(content, role):
                parts = (_read_part(part, role) for part in content)
                message["content"] = list(filter(None, parts))
            return message
        is_refusal = role == "assistant" and type(message.get("refusal")) is str
        if not is_refusal and (content is not None or any(map(message.get, _OTHER_CONTENT))):
            return message
        others = said_by_other_keys(cast(Message, message)).keys()
        if is_refusal and others <= {"refusal"}:
            message["content"] = message.pop("refusal")
        elif others:
            message["content"] = ""  # so that the audit names those keys, and no template fails
        elif role in ("user", "assistant"):
            name = f"messages[{index}] has no content"
            self.losses.append(Loss("messages", name, index, Cause.UNREADABLE))
        return message

    def _calls(self, given: Any, index: int) -> list[Any]:
        keeps_text = not self._is_for_vllm and self._habits.needs_arguments_as_text
        return read_calls(given, index, keeps_text, self.losses)

    def _with_calls(self, given: dict[str, Any], index: int) -> dict[str, Any]:
        message, calls = dict(given), self._calls(given.get("tool_calls"), index)
        is_older = "function_call" in message and not self._is_for_vllm
        if is_older and not self._habits.reads_function_call:
            calls += map(_wrapped, self._calls(message.pop("function_call"), index))
        if calls:
            message["tool_calls"] = calls
        else:  # some templates would write an empty list as a call
            message.pop("tool_calls", None)
        return message

    def _read_call_message(self, message: dict[str, Any], index: int) -> None:
        """The call belongs to the answer directly before it, if there is one."""
        functions = self._calls(message.get("content"), index)
        calls = list(map(_wrapped, functions))
        answer = message | {"role": "assistant", "content": "", "tool_calls": calls}
        if self.messages and self.messages[-1]["role"] == "assistant":
            before = self.messages.pop()
            if _learning_marks(before) != _learning_marks(message):
                raise InputError(
                    f"messages[{index}] is a call in the same turn as the message before it, but "
                    "the two differ in what is learned; mark both alike"
                )
            answer |= before | {"tool_calls": [*before.get("tool_calls", ()), *calls]}
        self.messages.append(answer)


def _with_usual_keys(given: dict[Any, Any]) -> dict[str, Any]:
    """Renames ShareGPT's `from` and `value`, and known keys that are in another letter case."""
    message = dict(given)
    for key in given:
        usual = str(key).strip().lower()
        if usual != key and usual in {*KNOWN_KEYS, "from", "value"} and given.get(usual) is None:
            message[usual] = message.pop(key)
    if message.get("role") is None and "from" in message:
        role = message.pop("from")
        message["role"] = "tool" if role == "observation" else role
        if "value" in message and message.get("content") is None:
            message["content"] = message.pop("value")
    return message


def _read_part(given: str | dict[str, Any], role: str) -> dict[str, Any] | None:
    """Returns None for a part of text that has nothing in it."""
    if isinstance(given, str):
        return {"type": "text", "text": given}
    part = {key: value for key, value in given.items() if value is not None}
    kind = part.get("type", "text")
    if kind in TEXT_TYPES or kind in ("thinking", "reasoning"):
        key = next((key for key in (kind, *_TEXT_KEYS) if type(part.get(key)) is str), None)
        kind = "thinking" if kind not in TEXT_TYPES and role == "assistant" else "text"
        text = {kind: part.pop(key)} if key else {}
        part.pop("type", None)
        return {"type": kind, **text, **part} if text or part else None
    return part


def _wrapped(function: Any) -> Any:
    is_wrapped = type(function) is dict and "function" in function
    return function if is_wrapped else {"type": "function", "function": function}


def _learning_marks(message: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in message.items() if is_a_learning_mark(key)}
