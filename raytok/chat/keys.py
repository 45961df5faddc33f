"""Tells what a key is that a message's form does not have: a note, or something that the chat says.

Real data is full of notes, such as `id` and `country`, and they may be left out. But a key whose
name or value is that of text or of calls must reach the ids, like the content itself.
"""

import re
from functools import lru_cache
from typing import Any

from raytok.chat.drops import Kind
from raytok.chat.message import MEDIA, REASONING_FIELDS, Message, fields_of, function_of

KNOWN_KEYS = frozenset(
    {"role", "content", "tool_calls", "function_call", "tool_call_id", "name", *REASONING_FIELDS}
)
MAX_KEY_CHARACTERS = 64

_WORDLESS = (bool, int, float)

# A name is judged by its last word: `system_prompt` is a prompt, and `prompt_id` is an id.
_TEXT_WORDS = frozenset(
    """answer attachment audio body caption completion content context document file image input
    instruction message msg output part prompt query question refusal reply response text
    transcript utterance value video""".split()  # noqa: SIM905
)
_CALL_WORDS = frozenset(
    "action arg argument call function observation parameter tool".split()  # noqa: SIM905
)
_REASONING_WORDS = frozenset({"analysis", "cot", "plan", "reasoning", "thinking", "thought"})
_CONTAINER_WORDS = frozenset({"block", "detail", "result", "step", "trace", "use"})
"""They say something only after a word of reasoning or of calls, as in `tool_result`."""
_NOTE_WORDS = frozenset(
    """at author category code control country created date detail format hash header id identifier
    idx index ip key lang language license meta metadata mode model name reason role signature
    source split state statu tag task time timestamp type url user uuid version""".split()  # noqa: SIM905
)
_LEARNING_WORD = re.compile(
    "(is|do|no|not|un)?(loss|train|weight|mask|learn|label|ignor|skip|supervis)"
)


def what_it_says(key: Any, value: Any, stands_alone: bool) -> Kind | None:
    """Returns None for a note. `stands_alone` is whether there is no content beside the key."""
    kind = kind_by_name(key) or _kind_by_shape(value)
    if kind is None and stands_alone and not is_a_note(key) and not is_a_learning_mark(key):
        kind = "messages"
    return kind if kind and _has_text(value) else None


def said_by_other_keys(message: Message) -> dict[str, Kind]:
    """Returns each of a message's unknown keys that is not a note, with what it holds."""
    fields, content = fields_of(message), message.get("content")
    has_reasoning = any(map(fields.get, REASONING_FIELDS))
    is_blank = not (content.strip() if type(content) is str else content)
    stands_alone = is_blank and not message.get("tool_calls")
    said = {}
    for key, value in fields.items():
        if key in KNOWN_KEYS or type(value) in _WORDLESS or value == content:
            continue
        kind = what_it_says(key, value, stands_alone)
        # OpenRouter and LiteLLM repeat a message's reasoning in forms of their own.
        if kind and not (kind == "reasoning" and has_reasoning):
            said[key] = kind
    return said


def said_in_part(part: dict[str, Any]) -> list[str]:
    """Returns the keys of a part that hold text. What an image is made of is not among them."""
    kind = str(part["type"])
    if kind in MEDIA:
        return [key for key in ("text", "caption") if key in part]
    own = [key for key in ("text", "thinking") if key in part]
    stands_alone = kind in ("text", "thinking") and not own
    others = (key for key in part if key != "type" and key not in own)
    return own + [key for key in others if what_it_says(key, part[key], stands_alone)]


def kind_by_name(key: Any) -> Kind | None:
    return _kind_by_name(str(key)[:MAX_KEY_CHARACTERS])


def is_a_note(key: Any) -> bool:
    """Whether its name alone says that it holds no text of the chat."""
    return _NOTE_WORDS.issuperset(_words(str(key)[:MAX_KEY_CHARACTERS])[-1:] or [""])


def is_a_learning_mark(key: Any) -> bool:
    """Whether it may say which text is learned, as `weight` and `loss_mask` do."""
    return _is_a_learning_mark(str(key)[:MAX_KEY_CHARACTERS])


@lru_cache(1024)
def _is_a_learning_mark(name: str) -> bool:
    return any(map(_LEARNING_WORD.match, re.findall("[a-z]+", _snake_case(name))))


@lru_cache(1024)
def _words(name: str) -> tuple[str, ...]:
    """Returns the words of a name, each without the s of a plural."""
    words = re.findall("[a-z]+", _snake_case(name))
    return tuple(word if word == "analysis" else word.removesuffix("s") for word in words)


def _snake_case(name: str) -> str:
    return re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower()


@lru_cache(1024)
def _kind_by_name(name: str) -> Kind | None:
    words = _words(name)
    if not words:
        return None
    last = words[-1]
    holds_something = any(last in each for each in (_TEXT_WORDS, _CONTAINER_WORDS))
    if last in _REASONING_WORDS or (holds_something and _REASONING_WORDS.intersection(words)):
        return "reasoning"
    if last in _CALL_WORDS or (holds_something and _CALL_WORDS.intersection(words)):
        return "tools"
    return "messages" if last in _TEXT_WORDS or words == ("result",) else None


def _kind_by_shape(value: Any) -> Kind | None:
    if type(value) is str:
        return None
    for item in value if type(value) in (list, tuple) else [value]:
        if type(item) is dict:
            if function_of(item).keys() >= {"name", "arguments"}:
                return "tools"
            if item.get("type") == "text" or item.keys() == {"text"}:
                return "messages"
    return None


def _has_text(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_has_text, value.values()))
    if isinstance(value, list | tuple):
        return any(map(_has_text, value))
    return isinstance(value, str) and value.strip() not in ("", "[]", "{}", "null")
