"""Tokens that `tokenizer_config.json` adds. transformers and vLLM follow it; the reference has
only `tokenizer.json`."""

import json
from typing import Any

from raytok.loading.reference import Reference, added_token

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")


def only_in_config(config: dict[str, Any], reference: Reference) -> list[dict[str, Any]]:
    """In the order in which they get their ids."""
    listed = config.get("added_tokens_decoder")
    by_id = sorted(listed.items(), key=_numeric) if isinstance(listed, dict) else []
    named = [config.get(f"{role}_token") for role in _ROLES]
    for key in ("additional_special_tokens", "extra_special_tokens"):
        extra = config.get(key)
        named += extra.values() if isinstance(extra, dict) else extra if type(extra) is list else ()
    known = {token["content"] for token in reference.layout["added_tokens"]}
    tokens: dict[str, dict[str, Any]] = {}
    for entry, is_named in [(entry, False) for _, entry in by_id] + [(e, True) for e in named]:
        entry = entry if isinstance(entry, dict) else {"content": entry}
        content, special = entry.get("content"), is_named or bool(entry.get("special"))
        if isinstance(content, str) and content and content not in known:
            token = added_token(content, 0, special) | {"normalized": not special}
            token |= {flag: bool(entry[flag]) for flag in _FLAGS if flag in entry}
            tokens.setdefault(content, token)["special"] |= special
    return list(tokens.values())


def _numeric(item: tuple[str, Any]) -> tuple[int, str]:
    return len(item[0]), item[0]


def with_tokens(text: str, tokens: list[dict[str, Any]]) -> str:
    """`tokenizers` numbers added tokens itself, whatever ids the file gives them."""
    content = json.loads(text)
    content["added_tokens"] = [*(content.get("added_tokens") or ()), *tokens]
    return json.dumps(content, ensure_ascii=False, separators=(",", ":"))
