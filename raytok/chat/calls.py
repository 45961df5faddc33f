"""Reads an answer's tool calls, and pairs the results with them."""

import json
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import msgspec

from raytok.chat.drops import Cause, Loss
from raytok.chat.habits import Habits
from raytok.chat.message import TOOL_ROLES, Call, Messages, function_of

MAX_JSON_LAYERS = 4
"""Some programs encode JSON text again."""


class _Unreadable(Exception):
    """Its text ends a sentence whose subject is what was to be read."""


def read_calls(given: Any, index: int, keeps_text: bool, losses: list[Loss]) -> list[Any]:
    """Takes a list of calls, one call, or JSON text of either, and may add to `losses`.

    With `keeps_text`, arguments that are JSON text are checked, and left as they are.
    """
    try:
        calls = list(given) if type(given) is list else _listed(_parsed(given))
        for number, call in enumerate(calls):
            calls[number] = _read_call(call, index, keeps_text, losses)
    except _Unreadable as error:
        losses.append(_loss("a call", index, error))
        return []
    return calls


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value] if value else []


def _read_call(call: Any, index: int, keeps_text: bool, losses: list[Loss]) -> Any:
    call = call if type(call) is dict else _parsed(call)
    function = function_of(call)
    if type(function.get("name")) is not str:
        if function.get("type", "function") == "function":  # any other is the template's own
            losses.append(_loss("a tool call", index, "names no function"))
        return call
    given = function.get("arguments")
    if type(given) is dict:
        return call
    try:
        arguments: Any = _arguments(given)
    except _Unreadable as error:
        losses.append(_loss("the arguments of a call", index, error))
        given, arguments = "{}", {}
    if keeps_text and type(given) is str:
        arguments = given
    read = function | {"arguments": arguments}
    return read if function is call else call | {"function": read}


def _loss(subject: str, index: int, fault: object) -> Loss:
    return Loss("tools", f"{subject} in messages[{index}] {fault}", index, Cause.UNREADABLE)


def _arguments(given: Any) -> dict[str, Any]:
    arguments = _parsed(given)
    if type(arguments) is not dict and arguments is not None:
        raise _Unreadable(f"are {arguments!r:.40}, not a JSON object")
    return arguments or {}


def _parsed(value: Any) -> Any:
    for _ in range(MAX_JSON_LAYERS):
        if type(value) is not str:
            break
        try:
            value = msgspec.json.decode(value)
        except (ValueError, RecursionError):
            # Python's slower reader also takes NaN, as vLLM's does.
            value = _parsed_leniently(value)
    return value


def _parsed_leniently(text: str) -> Any:
    try:
        return json.loads(text.strip() or "null")
    except (ValueError, RecursionError) as error:
        raise _Unreadable(f"cannot be read as JSON: {error}") from None


def check_results(messages: Messages, earlier_calls: Sequence[Call], habits: Habits) -> list[Loss]:
    """Puts each run of results in its calls' order, and returns the names that would be lost."""
    losses: list[Loss] = []
    roles = [message["role"] in TOOL_ROLES for message in messages]
    misnames = habits.names_results_by_first_call
    if not misnames and b"\1\1" not in bytes(roles):  # no two results stand together
        return losses
    start = stop = 0
    for are_results, run in groupby(roles):
        start, stop = stop, stop + len(list(run))
        if are_results and (misnames or stop - start > 1):
            calls = messages[start - 1].get("tool_calls", ()) if start else earlier_calls
            messages[start:stop] = _in_order(messages[start:stop], calls, habits)
            losses += _misnamed(messages[start:stop], calls, start) if misnames else ()
    return losses


def _in_order(results: Messages, calls: Sequence[Any], habits: Habits) -> Messages:
    """Goes by the results' ids or else by their names, if those tell each one's call."""
    ids = [call.get("id") if type(call) is dict else None for call in calls]
    names = [function_of(call).get("name") for call in calls]
    for key, known in ("tool_call_id", ids), ("name", names):
        given = [result.get(key) for result in results]
        if given == known and None not in given:
            break
        if all(type(each) is str for each in (*given, *known)):
            places = {each: place for place, each in enumerate(known)}
            if len(places) == len(known) and places.keys() >= {*given}:
                if key == "tool_call_id" and habits.writes_call_ids:
                    break
                return sorted(results, key=lambda result: places[result.get(key)])
    return results


def _misnamed(results: Messages, calls: Sequence[Any], start: int) -> list[Loss]:
    """For a template that gives every result the name of the first call."""
    functions = [*map(function_of, calls), *results]
    written = functions[0].get("name")
    names = {str(c.get("id")): function_of(c).get("name") for c in calls if type(c) is dict}
    losses = []
    for index, result in enumerate(results, start):
        name = result.get("name") or names.get(str(result.get("tool_call_id", "")))
        if name and written and str(name).removeprefix("functions.") != written:
            lost = f"the name of messages[{index}], which it writes as {written!r:.40}"
            losses.append(Loss("tools", lost, index))
    return losses
