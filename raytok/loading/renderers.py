"""Recognises the models whose chats vLLM 0.35 renders with code of its own, and no template."""

import re

from raytok.loading.files import Files
from raytok.loading.reference import Reference

_BY_TOKENS = {
    "the Harmony format": {"<|channel|>", "<|constrain|>"},
    "Mistral's own mode": {"[INST]", "[TOOL_CALLS]"},
    "DeepSeek's own mode": {"｜DSML｜"},
}
_ARCHITECTURES = re.compile(r"DeepseekV(32|4)|KimiK3|MoonshotKimia|HYV4VL|Inkling|Alpamayo2Super")


def own_renderer(files: Files, reference: Reference, has_template: bool) -> str | None:
    added = {token["content"] for token in reference.layout["added_tokens"]}
    for name, tokens in _BY_TOKENS.items():
        if tokens <= added:
            return name
    found = has_template and _ARCHITECTURES.search(files.text("config.json") or "")
    return f"its own mode for {found[0]}" if found else None
