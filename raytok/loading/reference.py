"""Hugging Face `tokenizers`, whose ids raytok promises. No other file imports it."""

import json
import re
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, product
from typing import Any

import numpy as np
import tokenizers
import xxhash
from numpy.typing import NDArray

from raytok.cache import cached_json
from raytok.errors import EngineError, InputError, LoadError, RaytokError
from raytok.forks import lazy
from raytok.loading.post_processor import BLANK, FIRST, SECOND, PostProcessor
from raytok.settings import Settings
from raytok.tokens import MAX_ID, Ids

MAX_IDS_WITH_GIL = 4096
"""`decode` holds the GIL, which would make a worker look frozen. `decode_batch` does not."""

_EXACT_SCORES = "raytok_exact_scores"
_BLANKS = re.compile(rf"(?:[^\S\x1c-\x1f]|{BLANK})*")  # Python alone takes those four for spaces


@contextmanager
def rust_errors_as(kind: type[RaytokError], doing: str) -> Iterator[None]:
    """Rust libraries raise a bare `Exception`, or a panic, which is not even that."""
    try:
        yield
    except BaseException as error:
        if isinstance(error, Exception) or type(error).__name__ == "PanicException":
            raise kind(f"{doing}: {error}") from None
        raise


def write_out(tokenizer: Any) -> str:
    """The `tokenizer.json` of a live tokenizer, from which `parse` makes one with the same ids.

    `tokenizers` reads some numbers with the last bit wrong, and between two Unigram splits that
    nearly tie, that bit decides. If it would misread a score, the text gets a mark for `parse`.
    """
    text = str(tokenizer.to_str())
    if not is_unigram(tokenizer) or parse(text).to_str() == text:
        return text
    content = json.loads(text)
    content["model"][_EXACT_SCORES] = True
    return json.dumps(content)


def parse(text: str) -> Any:
    """The `tokenizers.Tokenizer` of a `tokenizer.json`, or of a text from `write_out`."""
    tokenizer = tokenizers.Tokenizer.from_str(text)
    if is_unigram(tokenizer) and has_exact_scores(text):
        model = json.loads(text)["model"]
        entries = list(map(tuple, model["vocab"]))
        tokenizer.model = tokenizers.models.Unigram(
            entries, model["unk_id"], model["byte_fallback"]
        )
    return tokenizer


def is_unigram(tokenizer: Any) -> bool:
    return isinstance(tokenizer.model, tokenizers.models.Unigram)


def has_exact_scores(text: str) -> bool:
    """Whether `write_out` has marked this text. Inside a string, the quotes would be escaped."""
    return f'"{_EXACT_SCORES}": true' in text


class _Sliced(Sequence[int]):
    """Ids for `decode_batch`, which holds the GIL while it reads them: from a list, a second for
    each few million. Python code runs between these slices, so other threads get their turn."""

    def __init__(self, ids: Ids) -> None:
        self._ids = ids

    def __len__(self) -> int:
        return len(self._ids)

    def __getitem__(self, index: Any) -> Any:
        return self._ids[index].tolist()

    def __iter__(self) -> Iterator[int]:
        starts = range(0, len(self), MAX_IDS_WITH_GIL)
        return chain.from_iterable(self[start : start + MAX_IDS_WITH_GIL] for start in starts)


class Reference:
    """A `tokenizer.json` as `tokenizers` runs it, without saved truncation and padding.

    Loading one takes up to seconds. With `settings`, its outline is cached on disk, and it is
    loaded only when something needs more than that.
    """

    def __init__(self, text: str, name: str, settings: Settings | None = None) -> None:
        self.name = name
        self._text = text
        self.fingerprint = xxhash.xxh3_128_hexdigest(text.encode())
        self.key = f"{self.fingerprint} {tokenizers.__version__}"
        """For caching what is learned from this object."""
        outline = (
            cached_json(settings, "outline", self.key, self._outline)
            if settings
            else self._outline()
        )
        self.layout: dict[str, Any] = outline["layout"]
        """Everything in the file but the model, with the defaults and ids that are in force."""
        self.model_type: str = outline["model_type"]
        self.id_limit: int = outline["id_limit"]
        """One more than the highest id."""
        self.saved_padding: dict[str, Any] = outline["padding"] or {}
        processors = flatten(self.layout["post_processor"])
        self.post_processor = PostProcessor.of(outline["templates"], processors)
        if (single := self.post_processor.templates.get((1, True))) is None:
            raise LoadError(f"{self.name}: a post-processor must hold the text exactly once")
        ids = tuple(slot.id for slot in single)
        self.frame = ids[: ids.index(FIRST)], ids[ids.index(FIRST) + 1 :]
        """The ids that the post-processor puts before and after a document."""

    def _outline(self) -> dict[str, Any]:
        self._tokenizer = tokenizer = self._parse()
        padding = tokenizer.padding
        tokenizer.no_truncation()
        tokenizer.no_padding()
        id_limit = int(self._known_ids.max(initial=-1)) + 1
        if id_limit > MAX_ID:
            raise LoadError(f"{self.name}: it has the id {id_limit - 1}, and ids must fit in int32")
        # The model is nearly all of the file, so an empty one stands in while it is written out.
        model, tokenizer.model = tokenizer.model, tokenizers.models.BPE()
        layout = json.loads(tokenizer.to_str())
        tokenizer.model = model
        del layout["model"]
        templates = [
            (*way, t) for way in product((1, 2), (False, True)) if (t := self._slots(*way))
        ]
        tokenizer.post_processor = None
        facts = {"model_type": type(model).__name__, "id_limit": id_limit, "padding": padding}
        return {"layout": layout, "templates": templates, **facts}

    def _slots(self, count: int, add_special_tokens: bool) -> list[tuple[int, int, int]]:
        """What the post-processor makes of so many texts, each of two windows of one token."""
        names = {MAX_ID: FIRST, MAX_ID + 1: SECOND}
        texts = [tokenizers.Encoding.merge([]) for _ in range(count)]
        for number, text in enumerate(texts):
            text.pad(2, pad_id=MAX_ID + number, pad_type_id=number)
            text.truncate(1)
        with (
            suppress(*[LoadError] * (count == 2)),
            rust_errors_as(LoadError, f"{self.name}: the post-processor fails"),
        ):
            row = self._tokenizer.post_process(*texts, add_special_tokens=add_special_tokens)
            if sorted(filter(names.__contains__, row.ids)) == [*names][:count]:
                ids, later = [names.get(i, i) for i in row.ids], row.overflowing[count - 1]
                return list(zip(ids, row.type_ids, later.type_ids, strict=True))
        return []

    @lazy
    def _tokenizer(self) -> Any:
        return self._load()

    def _parse(self) -> Any:
        with rust_errors_as(LoadError, f"{self.name}: not a tokenizer.json that can be loaded"):
            return parse(self._text)

    def _load(self) -> Any:
        """Without the post-processor, which would trim offsets."""
        tokenizer = self._parse()
        tokenizer.no_truncation()
        tokenizer.no_padding()
        tokenizer.post_processor = None
        return tokenizer

    @lazy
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

    def align(self, text: str, split_special_tokens: bool = False) -> NDArray[np.int32]:
        """A place for each id, as `engines/alignment.py` describes them."""
        tokenizer = self._splitting_tokenizer if split_special_tokens else self._tokenizer
        with rust_errors_as(EngineError, "tokenizers cannot encode this text"):
            [row] = tokenizer.encode_batch([text], add_special_tokens=False)  # frees the GIL
        places = np.zeros((len(row), 5), np.int32)
        if len(row):
            places[:, :2], places[:, 2] = row.offsets, row.word_ids
            if self.post_processor.trims:
                places[:, 3:] = list(map(count_blanks, row.tokens))
        return places

    def encode_both_ways(self, texts: list[str]) -> list[list[list[int]]]:
        """By `split_special_tokens`, with no second load. Only while one thread has this object."""
        self._tokenizer.encode_special_tokens = True
        try:
            split = self.encode(texts)
        finally:
            self._tokenizer.encode_special_tokens = False
        return [self.encode(texts), split]

    def decode(self, ids: Ids, skip_special_tokens: bool = False) -> str:
        self.check_ids(ids)  # `tokenizers` would silently leave unknown ids out
        with rust_errors_as(EngineError, "tokenizers cannot decode these ids"):
            if len(ids) <= MAX_IDS_WITH_GIL:
                return str(self._tokenizer.decode(ids.tolist(), skip_special_tokens))
            return str(self._tokenizer.decode_batch([_Sliced(ids)], skip_special_tokens)[0])

    def knows(self, ids: Ids) -> NDArray[np.bool_]:
        return np.equal(self._known_ids[self._known_ids.searchsorted(ids, "right") - 1], ids)

    def check_ids(self, ids: Ids) -> None:
        if not (known := self.knows(ids)).all():
            position = int(known.argmin())
            raise self.unknown_id(ids[position], position)

    def unknown_id(self, token_id: int, position: int) -> InputError:
        return InputError(
            f"id {token_id} at position {position} is not in the vocabulary of "
            f"{self.name}, whose highest id is {self.id_limit - 1}"
        )

    @lazy
    def _known_ids(self) -> NDArray[np.int64]:
        """Ascending. The first is below any id, so that a search always lands on one."""
        added = self._tokenizer.get_added_tokens_decoder()
        return np.sort(np.r_[np.iinfo(np.int64).min, self._model_ids, np.fromiter(added, np.int64)])

    @lazy
    def _model_ids(self) -> NDArray[np.int64]:
        if is_unigram(self._tokenizer):  # a list, which may hold a token twice
            return np.arange(self._tokenizer.get_vocab_size(False))
        return np.fromiter(self._tokenizer.get_vocab(False).values(), np.int64)

    def token_id(self, token: str) -> int | None:
        found = self._added_ids.get(token)  # these need no loading
        return self._tokenizer.token_to_id(token) if found is None else found

    @lazy
    def _added_ids(self) -> dict[str, int]:
        return {token["content"]: token["id"] for token in self.layout["added_tokens"]}

    def find_token(self, token_id: int) -> str | None:
        token = self._tokenizer.id_to_token(token_id) if 0 <= token_id <= MAX_ID else None
        return None if token is None else str(token)

    @lazy
    def vocabulary_size(self) -> int:
        return int(self._tokenizer.get_vocab_size(with_added_tokens=True))

    def token_text(self, token_id: int) -> str:
        """As the vocabulary spells it."""
        return str(self._tokenizer.id_to_token(token_id))

    def skipped_ids(self) -> list[int]:
        """Those that `skip_special_tokens` leaves out: not one that the normalizer respells."""
        added = self.layout["added_tokens"]
        special = {token["content"] for token in added if token["special"]}
        return [token["id"] for token in added if self.token_text(token["id"]) in special]

    def with_added_tokens(
        self, added: list[dict[str, Any]], hidden: set[int]
    ) -> tuple["Reference", dict[int, int]]:
        """This tokenizer with other added tokens, and what each of its ids stands for here. Its
        model cannot spell the `hidden` ids.

        Its vocabulary is numbered without gaps, or new added tokens would get ids that are taken.
        """
        model, ids = self.written_model(), {}
        if isinstance(vocabulary := model["vocab"], dict):
            kept = {token: i for token, i in vocabulary.items() if i not in hidden}
            ids = dict(enumerate(kept.values()))
            model["vocab"] = {token: number for number, token in enumerate(kept)}
            if "merges" in model:
                model["merges"] = list(_merges_within(model))
        else:  # a piece's place in the list is its id, so it stays, under a name that no text has
            for token_id in filter(len(vocabulary).__gt__, hidden):
                vocabulary[token_id][0] = secrets.token_hex(8)
        changes = {"added_tokens": added, "model": model, "post_processor": None}
        twin = Reference(json.dumps(self.layout | changes), self.name)
        wanted = {token["content"]: token["id"] for token in added}
        return twin, ids | {t["id"]: wanted[t["content"]] for t in twin.layout["added_tokens"]}

    def written_model(self) -> dict[str, Any]:
        """As the file has it."""
        return dict(json.loads(self._text)["model"])

    def model(self) -> dict[str, Any]:
        """As `tokenizers` writes it, not as the file has it: some scores change in the last bit.

        This takes time and memory for each id below `id_limit`, used or not.
        """
        if np.bincount(self._model_ids).max(initial=0) > 1:
            raise EngineError("two entries of its vocabulary share an id")
        return json.loads(self._tokenizer.model.__getstate__())  # type: ignore[no-any-return]

    def merge(self, piece: str) -> list[int]:
        """The ids that the model alone gives one piece, spelled as in the vocabulary."""
        return [token.id for token in self._tokenizer.model.tokenize(piece)]

    def normalize(self, text: str) -> str:
        if not flatten(self.layout["normalizer"]):
            return text
        with rust_errors_as(EngineError, "its normalizer fails"):
            return str(self._tokenizer.normalizer.normalize_str(text))


def _merges_within(model: dict[str, Any]) -> Iterator[Any]:
    """Those whose parts and result are all in its vocabulary."""
    vocabulary, prefix = model["vocab"], model.get("continuing_subword_prefix") or ""
    for merge in model["merges"]:
        left, _, right = (
            merge.partition(" ") if isinstance(merge, str) else (merge[0], "", merge[1])
        )
        if all(token in vocabulary for token in (left, right, left + right[len(prefix) :])):
            yield merge


def count_blanks(token: str) -> tuple[int, int]:
    """At its start, and at its end."""
    leading, trailing = _BLANKS.match(token), _BLANKS.match(token[::-1])
    assert leading and trailing
    return leading.end(), trailing.end()


def flatten(component: dict[str, Any] | None) -> list[dict[str, Any]]:
    """The normalizers, or other parts of one kind, in a layout, without their `Sequence`s."""
    if component is None or component["type"] != "Sequence":
        return [component] if component else []
    parts = next(value for value in component.values() if isinstance(value, list))
    return [leaf for part in parts for leaf in flatten(part)]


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


def normalize(kind: str, text: str, *arguments: Any) -> str:
    return str(getattr(tokenizers.normalizers, kind)(*arguments).normalize_str(text))


def clean_up(tokens: list[str]) -> list[str]:
    """What the `WordPiece` decoder does to each token, apart from its prefix."""
    decoder = tokenizers.decoders.WordPiece(cleanup=True)
    return [decoder.decode([token]) if " " in token else token for token in tokens]


def pre_tokenize(kind: str, text: str, **options: Any) -> list[str]:
    splitter = getattr(tokenizers.pre_tokenizers, kind)(**options)
    return [piece for piece, _ in splitter.pre_tokenize_str(text)]
