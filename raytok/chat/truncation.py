"""Finds the end of a chat's text that truncation must keep, because it says whose turn it is."""

from raytok.chat.marks import Marked, last_mark_end
from raytok.chat.message import Variables
from raytok.chat.template import Template
from raytok.errors import InputError


def text_before_ending(
    template: Template, variables: Variables, text: str, is_continued: bool
) -> str:
    """Returns a text that is the same as `text` up to where its ending starts.

    The ending is the message that is being continued, or the generation prompt, or what a template
    that has no generation prompt writes after the last message, such as `[/INST]`.
    """
    messages, is_prompted = variables["messages"], variables["add_generation_prompt"]
    if is_continued:
        return _render(template, variables | {"messages": messages[:-1]})
    if not is_prompted and messages[-1]["role"] == "assistant":
        return text
    other = template.render(variables | {"add_generation_prompt": not is_prompted})
    if other != text:
        return other if is_prompted else text
    marked = _render(template, Marked(variables).variables)
    end = last_mark_end(marked)
    return text if end is None else text.removesuffix(marked[end:])


def _render(template: Template, variables: Variables) -> str:
    try:
        return template.render(variables) if variables["messages"] else ""
    except InputError:
        return ""
