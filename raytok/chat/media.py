"""The placeholders that a template writes for images, and how many ids each must become.

A model takes one id for each patch of an image, and a template writes one for the whole image.
Only the model's processor knows the number of patches, so the caller gives it.
"""

import re
from collections.abc import Collection, Iterable
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from raytok.errors import InputError, SettingsError
from raytok.loading.reference import Reference
from raytok.options import option
from raytok.tokens import Ids

MAX_IMAGE_TOKENS = 1 << 24
"""Of all the images of one call."""

_NAMES_A_MEDIUM = re.compile("image|img|vision|video|audio|media|patch", re.IGNORECASE)
_IS_A_BOUNDARY = re.compile("start|begin|end|[be]os|/", re.IGNORECASE)


class Placeholder(NamedTuple):
    medium: str
    token: str
    is_repeated: bool
    """If not, the model's processor puts other tokens in its place, as Gemma 3's does."""


def placeholder_of(medium: str, tags: Iterable[str]) -> Placeholder | None:
    """Picks among the tags that a template adds for one part. None means that it is left out."""
    own = [tag for tag in tags if _NAMES_A_MEDIUM.search(tag)]
    inner = [tag for tag in own if not _IS_A_BOUNDARY.search(tag)]
    return Placeholder(medium, (inner or own)[-1], bool(inner)) if own else None


def checked_counts(given: Any) -> tuple[int, ...] | None:
    if given is None:
        return None
    counts: list[Any] = list(given) if isinstance(given, Iterable) else [None]
    are_whole = all(isinstance(count, Integral) and int(count) >= 1 for count in counts)
    if not are_whole or sum(map(int, counts)) > MAX_IMAGE_TOKENS:
        raise SettingsError(
            f"image_tokens is {given!r:.60}; expected a whole number of at least 1 for each image, "
            f"and at most {MAX_IMAGE_TOKENS:,} in all"
        )
    return tuple(map(int, counts))


def with_images(
    ids: Ids,
    placeholders: Collection[Placeholder],
    counts: tuple[int, ...] | None,
    reference: Reference,
) -> Ids:
    """Repeats each image's placeholder as often as `counts` says."""
    if not placeholders:
        if counts:
            raise InputError("image_tokens is given, but the chat's template writes no image")
        return ids
    for each in placeholders:
        if each.medium != "image":
            raise InputError(
                f"the chat has {each.medium}, whose ids only the model's processor can make; "
                "give it the text of render_chat"
            )
    if counts is None:
        raise InputError(
            f"the chat has an image, for which the template writes one {min(placeholders).token}; "
            f"pass {option('image_tokens', ...)}, with the number of ids that each image takes"
        )
    places = np.flatnonzero(np.isin(ids, _image_ids(placeholders, reference)))
    if len(places) != len(counts):
        raise InputError(
            f"image_tokens has {len(counts)} numbers, and the chat has {len(places)} images"
        )
    if max(counts, default=1) > 1 and not all(each.is_repeated for each in placeholders):
        raise InputError(
            f"this model's processor puts other tokens in place of {min(placeholders).token}; "
            "pass 1 for each image, and leave the rest to the model server"
        )
    repeats = np.ones(len(ids), np.int64)
    repeats[places] = counts
    return ids.repeat(repeats)


def _image_ids(placeholders: Collection[Placeholder], reference: Reference) -> list[int]:
    ids = []
    for each in placeholders:
        token_id = reference.token_id(each.token)
        if token_id is None:
            raise InputError(
                f"{each.token} stands for an image, but is no token of {reference.name}"
            )
        ids.append(token_id)
    return ids
