"""The SGLang plugin. SGLang loads and mends its tokenizers as ever, and raytok then runs them.

SGLang calls `register` in each of its processes, so this file imports nothing heavy.
"""

from typing import Any

LOADERS = (
    "sglang.srt.hf_transformers.tokenizer.get_tokenizer",
    "sglang.srt.hf_transformers.processor.get_processor",
)


def register() -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    for loader in LOADERS:
        HookRegistry.register(loader, _after_loading, HookType.AFTER)


def _after_loading(loaded: Any, /, *_: Any, **options: Any) -> None:
    """`loaded` is a tokenizer, or a multimodal model's processor that holds one."""
    from raytok.integrations.transformers import adapt

    if options.get("tokenizer_backend", "huggingface") == "huggingface":
        adapt(getattr(loaded, "tokenizer", loaded))
