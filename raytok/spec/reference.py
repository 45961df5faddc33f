"""Hugging Face `tokenizers`, whose ids raytok promises. No other file imports it."""

import json
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import tokenizers
import xxhash
from numpy.typing import NDArray

from raytok.errors import EngineError, InputError, LoadError, RaytokError
from raytok.tokens import MAX_ID, Ids

_MODEL_KEY = ',"model":'


@contextmanager
def rust_errors_as(kind: type[RaytokError], doing: str) -> Iterator[None]:
    """Rust libraries raise a bare `Exception`, or a panic, which is not even that."""
    try:
        yield
    except BaseException as error:
        if isinstance(error, Exception) or type(error).__name__ == "PanicException":
            raise kind(f"{doing}: {error}") from None
        raise


class Reference:
    """A `tokenizer.json` as `tokenizers` runs it, without saved truncation and padding."""

    def __init__(self, text: str, name: str) -> None:
        self.name = name
        self._text = text
        self._tokenizer = self._load()
        self.fingerprint = xxhash.xxh3_128_hexdigest(text.encode())
        self.key = f"{self.fingerprint} {tokenizers.__version__}"
        """For caching what is learned from this object."""

    def _load(self) -> Any:
        with rust_errors_as(LoadError, f"{self.name}: not a tokenizer.json that can be loaded"):
            tokenizer = tokenizers.Tokenizer.from_str(self._text)
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    @cached_property
    def _splitting_tokenizer(self) -> Any:
        # The switch belongs to the tokenizer, not to the call, so threads cannot share one.
        tokenizer = self._load()
        tokenizer.encode_special_tokens = True
        return tokenizer

    def encode(self, texts: list[str], split_special_tokens: bool = False) -> list[list[int]]:
        """The ids of each text, with nothing put before or after."""
        tokenizer = self._splitting_tokenizer if split_special_tokens else self._tokenizer
        with rust_errors_as(EngineError, "tokenizers cannot encode this text"):
            return [row.ids for row in tokenizer.encode_batch_fast(texts, add_special_tokens=False)]

    def encode_both_ways(self, texts: list[str]) -> dict[bool, list[list[int]]]:
        """By `split_special_tokens`, with no second load. Only while one thread has this object."""
        self._tokenizer.encode_special_tokens = True
        try:
            split = self.encode(texts)
        finally:
            self._tokenizer.encode_special_tokens = False
        return {False: self.encode(texts), True: split}

    def decode(self, ids: Ids, skip_special_tokens: bool = False) -> str:
        self.check_ids(ids)  # `tokenizers` would silently leave unknown ids out
        with rust_errors_as(EngineError, "tokenizers cannot decode these ids"):
            return str(self._tokenizer.decode(ids.tolist(), skip_special_tokens))

    def check_ids(self, ids: Ids) -> None:
        known = (ids >= 0) & (ids < self.id_limit) & self._known_ids.take(ids, mode="clip")
        if not known.all():
            position = int(known.argmin())
            raise InputError(
                f"id {ids[position]} at position {position} is not in the vocabulary of "
                f"{self.name}, whose highest id is {self.id_limit - 1}"
            )

    @property
    def id_limit(self) -> int:
        """One more than the highest id."""
        return len(self._known_ids)

    @cached_property
    def _known_ids(self) -> NDArray[np.bool_]:
        added = self._tokenizer.get_added_tokens_decoder()
        return np.bincount(np.append(self._model_ids, list(added)).astype(np.int64)).astype(bool)

    @cached_property
    def _model_ids(self) -> NDArray[np.int64]:
        return np.fromiter(self._tokenizer.get_vocab(False).values(), np.int64)

    def token_id(self, token: str) -> int | None:
        return self._tokenizer.token_to_id(token)  # type: ignore[no-any-return]

    def token_text(self, token_id: int) -> str:
        """As the vocabulary spells it."""
        return str(self._tokenizer.id_to_token(token_id))

    def with_layout(self, changes: dict[str, Any]) -> str:
        """The tokenizer as JSON, with some of `layout` replaced. Each unused id among the model's
        gets a token that no text spells: fastokens refuses gaps, and `tokenizers` would give new
        added tokens ids that are taken."""
        gaps = np.flatnonzero(np.bincount(self._model_ids) == 0)
        fillers = "".join(f'"{secrets.token_hex(16)}":{gap},' for gap in gaps)
        model = self.model_json.replace('"vocab":{', '"vocab":{' + fillers, 1)
        return f"{json.dumps(self.layout | changes)[:-1]}{_MODEL_KEY}{model}}}"

    def frame(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The ids that the post-processor puts before and after a document."""
        document = self._tokenizer.encode("", add_special_tokens=False)
        document.pad(1, pad_id=MAX_ID)
        with rust_errors_as(LoadError, f"{self.name}: the post-processor fails"):
            ids = self._tokenizer.post_process(document).ids
        if ids.count(MAX_ID) != 1:
            raise LoadError(f"{self.name}: a post-processor must hold the text exactly once")
        at = ids.index(MAX_ID)
        return tuple(ids[:at]), tuple(ids[at + 1 :])

    @property
    def layout(self) -> dict[str, Any]:
        """Everything in the file but the model, with the defaults and ids that are in force."""
        return self._serialised[0]

    @property
    def model_json(self) -> str:
        return self._serialised[1]

    @cached_property
    def _serialised(self) -> tuple[dict[str, Any], str]:
        # The model is nearly all of the file, and the last key. Few callers need it parsed.
        layout, _, model = self._tokenizer.to_str().rpartition(_MODEL_KEY + "{")
        return json.loads(layout + "}"), "{" + model[:-1]

    def check_plain_bpe(self) -> None:
        """Refuse a model that only `tokenizers` itself can run."""
        model = self._tokenizer.model
        if not isinstance(model, tokenizers.models.BPE):
            raise EngineError(f"its model is {type(model).__name__}, not BPE")
        for option in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
            if getattr(model, option):
                raise EngineError(f"its BPE model uses {option}")
        if np.bincount(self._model_ids).max(initial=0) > 1:
            raise EngineError("two entries of its vocabulary share an id")

    @property
    def ignores_merges(self) -> bool:
        """Whether a piece that is in the vocabulary is one token, whatever the merges say."""
        return bool(self._tokenizer.model.ignore_merges)

    def merge(self, piece: str) -> list[int]:
        """The ids that the model alone gives one piece, spelled as in the vocabulary."""
        return [token.id for token in self._tokenizer.model.tokenize(piece)]

    def normalize(self, text: str) -> str:
        normalizer = self._tokenizer.normalizer
        return text if normalizer is None else str(normalizer.normalize_str(text))


def added_token(content: str, token_id: int | None, special: bool = True) -> dict[str, Any]:
    """One that matches its text and no more, as `tokenizer.json` spells it."""
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": token_id, "content": content, **flags, "special": special}


def frame_processor(before: tuple[int, ...], after: tuple[int, ...]) -> dict[str, Any] | None:
    """The post-processor that puts these ids around a document, as `tokenizer.json` spells it."""
    if not before and not after:
        return None
    head, tail = (
        [{"SpecialToken": {"id": str(token), "type_id": 0}} for token in ids]
        for ids in (before, after)
    )
    single = [*head, {"Sequence": {"id": "A", "type_id": 0}}, *tail]
    tokens = {str(t): {"id": str(t), "ids": [t], "tokens": [str(t)]} for t in before + after}
    return {
        "type": "TemplateProcessing",
        "single": single,
        "pair": single,
        "special_tokens": tokens,
    }


def split_by_regex(regex: str, text: str) -> list[str]:
    with rust_errors_as(LoadError, f"tokenizers rejects the regex {regex}"):
        return pre_tokenize("Split", text, pattern=tokenizers.Regex(regex), behavior="isolated")


def remove_matches(regex: str, text: str) -> str:
    with rust_errors_as(EngineError, f"tokenizers rejects the regex {regex}"):
        return str(tokenizers.decoders.Replace(tokenizers.Regex(regex), "").decode([text]))


def unicode_normalize(form: str, text: str) -> str:
    return str(getattr(tokenizers.normalizers, form)().normalize_str(text))


def pre_tokenize(kind: str, text: str, **options: Any) -> list[str]:
    splitter = getattr(tokenizers.pre_tokenizers, kind)(**options)
    return [piece for piece, _ in splitter.pre_tokenize_str(text)]
