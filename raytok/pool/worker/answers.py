"""What a worker does with one batch of requests. There is no Ray in it."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from raytok.data.documents import Documents
from raytok.data.rows import offsets_of
from raytok.frontend.core import Core
from raytok.frontend.prefix_cache import MIN_PROMPT_CHARACTERS
from raytok.frontend.request import Chat, Prompt, Shape
from raytok.tokens import Ids, TokenIds


class EncodeBatch(NamedTuple):
    documents: Documents
    shape: Shape


class Decode(NamedTuple):
    ids: Ids
    skip_special_tokens: bool


class Bundle(NamedTuple):
    """Many prompts in one call. The result is all their ids, and where each one's begin."""

    prompts: list[Any]
    shape: Shape | None = None
    """If set, the prompts are bare strings, which cost a fraction as much to send and encode."""

    @classmethod
    def of(cls, prompts: list[Prompt]) -> "Bundle":
        shape, texts = prompts[0].shape, [p.parts[0] for p in prompts if len(p.parts) == 1]
        is_plain = (
            len(texts) == len(prompts)
            and all(prompt.shape is shape for prompt in prompts)
            and all(isinstance(text, str) and len(text) < MIN_PROMPT_CHARACTERS for text in texts)
        )
        return cls(texts, shape) if is_plain else cls(prompts)


Payload = Prompt | Chat | EncodeBatch | Decode | Bundle


def answer(core: Core, payloads: Sequence[Payload]) -> list[Any]:
    """Each one's result or exception. Those that can share an engine call do."""
    groups: defaultdict[object, list[int]] = defaultdict(list)
    for index, payload in enumerate(payloads):
        kind = type(payload) if isinstance(payload, Decode | Bundle) else None
        groups[payload.shape if isinstance(payload, EncodeBatch) else kind].append(index)
    results: list[Any] = [None] * len(payloads)
    for indices in groups.values():
        answers = _answer_or_isolate(core, [payloads[index] for index in indices])
        for index, result in zip(indices, answers, strict=True):
            results[index] = result
    return results


def _answer_or_isolate(core: Core, payloads: list[Any]) -> list[Any]:
    try:
        return _answer_together(core, payloads)
    except Exception as error:
        if len(payloads) == 1:
            return [error]
    return [result for payload in payloads for result in _answer_or_isolate(core, [payload])]


def _answer_together(core: Core, payloads: list[Any]) -> list[Any]:
    if isinstance(payloads[0], Decode):
        return [core.decoder.decode(*payload) for payload in payloads]
    if isinstance(payloads[0], Bundle):
        return [_answer_bundle(core, bundle) for bundle in payloads]
    if not isinstance(payloads[0], EncodeBatch):
        return list(map(TokenIds, core.encode_requests(payloads)))
    batches = [payload.documents for payload in payloads]
    rows = core.encode_documents(Documents.concatenate(batches), payloads[0].shape)
    bounds = offsets_of(list(map(len, batches))).tolist()
    return [rows.slice(start, stop).to_arrow() for start, stop in pairwise(bounds)]


def _answer_bundle(core: Core, bundle: Bundle) -> tuple[Ids, list[int]]:
    if bundle.shape:
        rows = core.encode_documents(Documents(bundle.prompts), bundle.shape)
        return rows.ids, rows.offsets.tolist()
    each = core.encode_requests(bundle.prompts)
    return np.concatenate(each), [0, *accumulate(map(len, each))]
