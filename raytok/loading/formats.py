"""Finds the file that defines a tokenizer, and turns other formats into a `tokenizer.json`."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from raytok.errors import LoadError
from raytok.loading import converted, tekken, tiktoken
from raytok.loading.files import TOKENIZER_FILE, Files

# A rank file or a SentencePiece model, and not, say, a file of weights.
_MODEL_FILE = re.compile(r".*(token|piece|spm).*\.model(\.v\w+)?")
_CONVERT = (
    "write a tokenizer.json with transformers' "
    "AutoTokenizer.from_pretrained(MODEL).save_pretrained(FOLDER), and load that folder"
)


def read_definition(files: Files, config: dict[str, Any]) -> tuple[str, dict[str, str]]:
    """The text of a `tokenizer.json`, and the `bos_token` and the like that the format implies."""
    obstacle = f"has no {TOKENIZER_FILE}, nor any other file that defines a tokenizer"
    for filename in _candidates(files):
        path = files.locate(filename)
        if path and (path.name in converted.VOCABULARY_FILES or _is_sentencepiece(path)):
            if "AutoTokenizer" not in config.get("auto_map", ()):
                return converted.convert(files, path.name)
        elif (text := files.text(filename)) is None:
            continue
        elif tekken.is_tekken(text):
            return tekken.read(text, files.name).to_json(files.name), tekken.NAMED_TOKENS
        elif not tiktoken.is_rank_file(text):
            return text, {}
        elif ranks := tiktoken.read(text, files.name, config):
            return ranks.to_json(files.name), {}
        else:
            obstacle = f"holds a rank file that is not one of OpenAI's; {tiktoken.HOW_TO_DESCRIBE}"
    if "auto_map" in config:
        obstacle = f"needs custom code, which raytok never runs; {_CONVERT}. It {obstacle}"
    raise LoadError(f"{files.name} {obstacle}")


def _candidates(files: Files) -> Iterator[str]:
    """Best first. A file that the caller named answers to `TOKENIZER_FILE`."""
    yield TOKENIZER_FILE
    if files.locate(TOKENIZER_FILE) is not None:
        return
    yield "tekken.json"
    names = sorted(files.list_folder(""))
    if len(rank_files := [name for name in names if name.endswith(".tiktoken")]) > 1:
        raise LoadError(f"{files.name} holds {' and '.join(rank_files)}; name the file to load")
    yield from rank_files
    yield from filter(_MODEL_FILE.fullmatch, names)
    yield from (name for name in converted.VOCABULARY_FILES if name in names)


def _is_sentencepiece(path: Path) -> bool:
    """It is a protocol buffer whose first field is a message, whose first field is a string."""
    try:
        with path.open("rb") as file:
            return file.read(3)[::2] == b"\n\n" and b"\x15" in file.read(64)
    except OSError:  # `Files.text` says what is wrong
        return False
