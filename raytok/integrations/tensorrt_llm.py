"""For TensorRT-LLM: pass `--custom_tokenizer raytok.integrations.tensorrt_llm.Tokenizer`."""

from typing import Any

from tensorrt_llm.tokenizer.tokenizer import TransformersTokenizer

from raytok.integrations.transformers import adapt

__all__ = ["Tokenizer"]

_DEFAULTS = {"legacy": False, "padding_side": "left", "truncation_side": "left"}
"""TensorRT-LLM gives these to its own tokenizer, and not to a custom one."""


class Tokenizer(TransformersTokenizer):  # type: ignore[misc]
    """TensorRT-LLM's usual wrapper, around a tokenizer that raytok runs."""

    @classmethod
    def from_pretrained(cls, pretrained_model_dir: Any, **options: Any) -> Any:
        wrapper = super().from_pretrained(pretrained_model_dir, **_DEFAULTS | options)
        adapt(wrapper.tokenizer)
        return wrapper
