"""The older formats, which say nothing of their pipeline. transformers knows it by the model."""

from raytok.errors import LoadError
from raytok.loading.files import Files

VOCABULARY_FILES = ("vocab.json", "vocab.txt")


def convert(files: Files, filename: str) -> tuple[str, dict[str, str]]:
    """The text of a `tokenizer.json`, and the `bos_token` and the like."""
    try:
        from transformers import AutoTokenizer
    except ModuleNotFoundError:
        raise LoadError(
            f"{files.name} has {filename} and no tokenizer.json, so transformers must convert it; "
            'install raytok with its extra, pip install ".[transformers]"'
        ) from None
    try:
        tokenizer = AutoTokenizer.from_pretrained(**files.origin, trust_remote_code=False)
        return tokenizer.backend_tokenizer.to_str(), dict(tokenizer.special_tokens_map)
    except Exception as error:  # each of its converters has errors of its own
        raise LoadError(
            f"{files.name}: transformers cannot convert {filename}; it needs the model's "
            f"config.json or tokenizer_config.json beside it ({' '.join(str(error).split()):.200})"
        ) from None
