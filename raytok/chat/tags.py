"""Compares a template's own text by whole tags and words."""

import re
from itertools import accumulate, takewhile

TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
_ATOMS = re.compile(rf"{TAG.pattern}|\w+|.", re.DOTALL)
"""Text is parted between two of these, so that `<think>` is not taken to begin `<tool_call>`."""


def beginnings(text: str) -> list[str]:
    """The longest first."""
    return list(accumulate(_ATOMS.findall(text)))[::-1]


def shared_beginning(first: str, second: str) -> str:
    pairs = zip(_ATOMS.findall(first), _ATOMS.findall(second), strict=False)
    return "".join(atom for atom, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
