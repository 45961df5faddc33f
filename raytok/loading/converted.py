"""The older formats, which say nothing of their pipeline. transformers knows it by the model."""

from raytok.errors import LoadError
from raytok.loading.files import Files

VOCABULARY_FILES = ("vocab.json", "vocab.txt")
_FIRST_TO_KEEP_THE_PREFIX = (5, 24)
"""Earlier transformers drop SentencePiece's leading space, unless the model has its own class."""


def convert(files: Files, filename: str) -> tuple[str, dict[str, str]]:
    """The text of a `tokenizer.json`, and the `bos_token` and the like."""
    try:
        from transformers import AutoTokenizer, __version__
    except ModuleNotFoundError:
        raise LoadError(
            f"{files.name} has {filename} and no tokenizer.json, so transformers must convert it; "
            'install raytok with its extra, pip install ".[transformers]"'
        ) from None
    try:
        tokenizer = AutoTokenizer.from_pretrained(**files.origin, trust_remote_code=False)
        converted = tokenizer.backend_tokenizer.to_str(), dict(tokenizer.special_tokens_map)
    except Exception as error:  # each of its converters has errors of its own
        raise LoadError(
            f"{files.name}: transformers cannot convert {filename}; it needs the model's "
            f"config.json or tokenizer_config.json beside it ({' '.join(str(error).split()):.200})"
        ) from None
    is_generic = type(tokenizer).__name__ == "TokenizersBackend"
    is_old = tuple(map(int, __version__.split(".")[:2])) < _FIRST_TO_KEEP_THE_PREFIX
    if is_old and is_generic and filename not in VOCABULARY_FILES:
        raise LoadError(
            f"{files.name}: transformers {__version__} would convert {filename} wrongly; upgrade "
            'it, or name the model\'s "tokenizer_class" in a tokenizer_config.json beside it'
        )
    return converted
