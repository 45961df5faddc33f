"""Reads Mistral's `tekken.json`: ranks, behind a block of special tokens."""

import base64
import json

from raytok.errors import LoadError
from raytok.loading.ranks import Ranks

NAMED_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}

# Files up to version 7 need not list their special tokens.
_IMPLIED_SPECIAL_TOKENS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]"),
    *("[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"),
    "[TOOL_CONTENT]",
)


def is_tekken(text: str) -> bool:
    """Quotes inside a JSON string are escaped, so no `tokenizer.json` has these two keys."""
    return '"token_bytes"' in text and '"default_num_special_tokens"' in text


def read(text: str, name: str) -> Ranks:
    try:
        content = json.loads(text)
        config = content["config"]
        reserved = config["default_num_special_tokens"]
        listed = {t["rank"]: t["token_str"] for t in content.get("special_tokens") or ()}
        names = listed or dict(enumerate(_IMPLIED_SPECIAL_TOKENS))
        special_ids = {names.get(rank, f"<SPECIAL_{rank}>"): rank for rank in range(reserved)}
        ids = {
            base64.b64decode(token["token_bytes"], validate=True): reserved + token["rank"]
            for token in content["vocab"][: config["default_vocab_size"] - reserved]
        }
        return Ranks(ids, config["pattern"], special_ids, (special_ids["<s>"],))
    except (KeyError, TypeError, ValueError) as error:
        raise LoadError(f"{name}: not a tekken.json that can be loaded: {error!r}") from None
