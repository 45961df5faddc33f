"""The one form that a message has once it has been read.

It is made of JSON's types, so a template can take the usual message as it is, with no copy.
"""

from typing import Any, NotRequired, Required, TypedDict, cast

TOOL_ROLES = ("tool", "function", "ipython", "observation")
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
THINK_END = "</think>"
"""An answer may hold its reasoning itself, before this."""

TEXT_TYPES = ("text", "input_text", "output_text", "refusal")
MEDIA = {
    **dict.fromkeys(("image", "image_url", "input_image", "image_pil"), "image"),
    **dict.fromkeys(("video", "video_url"), "video"),
    **dict.fromkeys(("audio", "audio_url", "input_audio"), "audio"),
}
"""By a part's type."""
_PART_TYPES = (*TEXT_TYPES, *MEDIA, "thinking", "tool_reference")


class Part(TypedDict, total=False):
    """Text has the type `text`, and reasoning `thinking`. Any other part is as it was given."""

    type: Required[str]
    text: str
    thinking: str


class Function(TypedDict):
    name: str
    arguments: dict[str, Any] | str
    """They are JSON text only for a template that cannot write an object."""


class Call(TypedDict):
    """A call that was given without `function` is that function itself. See `function_of`."""

    function: Function
    id: NotRequired[str]


class Message(TypedDict, total=False):
    """Only `content` may be None. Keys that are not listed here stay: see `keys.py`."""

    role: Required[str]
    content: Any
    """Text, a list of `Part`, None, or data such as a tool may return."""
    reasoning_content: str
    tool_calls: list[Call]
    tool_call_id: str
    name: str


Messages = list[Message]
Variables = dict[str, Any]
"""All that a template gets from its caller, `messages` and `tools` included."""


def fields_of(message: Message) -> dict[str, Any]:
    """Returns the same object, for code that goes through keys that have no fixed name."""
    return cast(dict[str, Any], message)


def ends_in_a_prompt(messages: Messages, asked: object) -> bool:
    """Unless the caller says otherwise, a generation prompt follows any message but an answer."""
    return messages[-1]["role"] != "assistant" if asked is None else bool(asked)


def looks_like_parts(content: Any) -> bool:
    return isinstance(content, list | tuple) and all(
        isinstance(item, str) or (isinstance(item, dict) and ("type" in item or "text" in item))
        for item in content
    )


def is_parts(content: Any, role: str) -> bool:
    """A tool may return any list as data, so its list must also have a part of a known type."""
    if not looks_like_parts(content):
        return False
    types = (item.get("type") for item in content if isinstance(item, dict))
    return role not in TOOL_ROLES or any(each in _PART_TYPES for each in types)


def text_of(part: Any) -> str | None:
    """Returns a part's text, or None if it is reasoning or an image, say."""
    text = part if isinstance(part, str) else part.get("text")
    return text if isinstance(text, str) else None


def function_of(holder: Any) -> dict[str, Any]:
    """Returns the function of a call or a tool, with or without OpenAI's wrapper around it."""
    if type(holder) is not dict:
        return {}
    function = holder.get("function")
    return function if type(function) is dict else holder


def with_reasoning_names(message: Message) -> Message:
    """Gives a message's reasoning each of the three names that templates have for it."""
    fields = fields_of(message)
    for name in REASONING_FIELDS:
        if name in fields:
            return cast(Message, dict.fromkeys(REASONING_FIELDS, fields[name]) | fields)
    return message
