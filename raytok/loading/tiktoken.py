"""Reads a tiktoken rank file: on each line, a token's bytes in base64 and its rank.

The file says nothing of its regex or its special tokens. OpenAI's own files are known by their
hashes. Any other needs a `tokenizer_config.json` that gives them.
"""

import base64
import hashlib
import re
from typing import Any

from raytok.errors import LoadError
from raytok.loading.byte_level import BYTE_LEVEL_REGEX
from raytok.loading.ranks import Ranks

_FIRST_LINE = re.compile(r"\s*[A-Za-z0-9+/]+=* \d+\s")

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_CL100K = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
_O200K = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?"
    rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
)
_FILL_IN = {"<|fim_prefix|>": 100258, "<|fim_middle|>": 100259, "<|fim_suffix|>": 100260}

# By the start of the file's SHA-256: r50k_base, p50k_base, cl100k_base and o200k_base.
_KNOWN = {
    "306cd27f03c1a714": (BYTE_LEVEL_REGEX, {"<|endoftext|>": 50256}),
    "94b5ca7dff4d0076": (BYTE_LEVEL_REGEX, {"<|endoftext|>": 50256}),
    "223921b76ee99bde": (_CL100K, {"<|endoftext|>": 100257, **_FILL_IN, "<|endofprompt|>": 100276}),
    "446a9538cb6c348e": (_O200K, {"<|endoftext|>": 199999, "<|endofprompt|>": 200018}),
}

HOW_TO_DESCRIBE = (
    'put its regex under "pat_str", and its special tokens under "added_tokens_decoder", in a '
    "tokenizer_config.json beside it"
)


def is_rank_file(text: str) -> bool:
    return _FIRST_LINE.match(text) is not None


def read(text: str, name: str, config: dict[str, Any]) -> Ranks | None:
    """None if its regex is not known."""
    digest = hashlib.sha256(text.strip().encode() + b"\n").hexdigest()[:16]
    regex, special_ids = _KNOWN.get(digest, (None, {}))
    if not isinstance(regex := config.get("pat_str", regex), str):
        return None
    try:
        listed = config.get("added_tokens_decoder", {}).items()
        special_ids = {token["content"]: int(number) for number, token in listed} or special_ids
    except (AttributeError, KeyError, TypeError, ValueError):
        raise LoadError(
            f'{name}: added_tokens_decoder must look like {{"7": {{"content": "<|end|>"}}}}'
        ) from None
    return Ranks(_read_ranks(text, name), regex, special_ids)


def _read_ranks(text: str, name: str) -> dict[bytes, int]:
    ids = {}
    for number, line in enumerate(text.splitlines(), 1):
        try:
            if line.strip():
                token, rank = line.split()
                ids[base64.b64decode(token, validate=True)] = int(rank)
        except ValueError:
            raise LoadError(
                f"{name} line {number}: expected base64 and a rank, got {line!r:.60}"
            ) from None
    return ids
