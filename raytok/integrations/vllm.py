"""The vLLM plugin. With raytok installed beside vLLM, pass `--tokenizer-mode raytok`.

vLLM calls `register` in each of its processes, whatever the mode, so this file imports nothing.
"""

from typing import Any

MODE = "raytok"


def register() -> None:
    from vllm.renderers.registry import RENDERER_REGISTRY
    from vllm.tokenizers.registry import TokenizerRegistry

    TokenizerRegistry.register(MODE, __name__, Loader.__name__)
    RENDERER_REGISTRY.register(MODE, "vllm.renderers.hf", "HfRenderer")


class Loader:
    """What vLLM's registry expects of a tokenizer class."""

    @classmethod
    def from_pretrained(cls, source: Any, download_dir: str | None = None, **options: Any) -> Any:
        from vllm.tokenizers.hf import get_cached_tokenizer

        from raytok.integrations.transformers import from_pretrained

        return get_cached_tokenizer(from_pretrained(source, cache_dir=download_dir, **options))
