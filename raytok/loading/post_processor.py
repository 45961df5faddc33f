"""What a tokenizer's post-processor does, as data: its templates, and how it trims offsets."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

FIRST, SECOND = -1, -2
"""In a template, in place of an id: the ids of a text, and of its pair."""

BLANK = "Ġ"
"""`trim_offsets` takes this off a token's ends, and whitespace."""


class Slot(NamedTuple):
    id: int
    type_id: int = 0
    later_type_id: int = 0
    """In a text's windows after the first, where the reference does not follow the template."""


Template = tuple[Slot, ...]


@dataclass(frozen=True)
class PostProcessor:
    templates: dict[tuple[int, bool], Template]
    """By the number of texts, and whether special tokens are added. One that does not hold each
    text once is missing."""
    trims: tuple[bool, ...]
    """Each time that it trims offsets, whether it spares one space before the first token."""

    @classmethod
    def of(cls, observed: list[Any], parts: list[dict[str, Any]]) -> Self:
        """From what the reference was seen to do, and the file's processors in order."""
        templates = {(count, adds): tuple(map(Slot._make, t)) for count, adds, t in observed}
        return cls(templates, tuple(p["add_prefix_space"] for p in parts if p.get("trim_offsets")))
