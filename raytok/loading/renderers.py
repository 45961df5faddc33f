"""Recognises the models whose chats vLLM 0.36 renders with code of its own, and no template."""

from raytok.loading.files import Files
from raytok.loading.reference import Reference

_BY_TOKENS = {
    "the Harmony format": {"<|channel|>", "<|constrain|>"},
    "Mistral's own mode": {"[INST]", "[TOOL_CALLS]"},
    "DeepSeek's own mode": {"｜DSML｜"},
}
_MODES = {
    "Alpamayo2Super": "alpamayo2_super",
    "DeepseekV32": "deepseek_v32",
    "DeepseekV41": "deepseek_v41",
    "DeepseekV4": "deepseek_v4",
    "ErgoForCausalLM": "ergo",
    "HYV4VL": "hy_v4",
    "Inkling": "inkling",
    "KimiK3": "kimi_k3",
    "MoonshotKimia": "kimi_audio",
    "Qwen4MoeForConditionalGeneration": "qwen4",
}
"""The `--tokenizer-mode` that vLLM chooses, by the first of these that begins an architecture."""


def own_mode(architectures: object) -> tuple[str, str] | None:
    """Returns the architecture's beginning and vLLM's mode for it, if it has one of its own."""
    names = [str(each) for each in architectures] if isinstance(architectures, list) else []
    found = (item for item in _MODES.items() if any(name.startswith(item[0]) for name in names))
    return next(found, None)


def architectures_of(files: Files) -> object:
    return files.mapping("config.json").get("architectures")


def own_renderer(files: Files, reference: Reference, has_template: bool) -> str | None:
    added = {token["content"] for token in reference.layout["added_tokens"]}
    for name, tokens in _BY_TOKENS.items():
        if tokens <= added:
            return name
    found = own_mode(architectures_of(files)) if has_template else None
    return f"its own mode for {found[0]}" if found else None
