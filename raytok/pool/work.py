"""What a worker does with one batch of requests. There is no Ray in it."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate, islice, pairwise
from typing import Any, NamedTuple

import numpy as np

from raytok.documents import Documents
from raytok.rows import offsets_of
from raytok.text.core import Core
from raytok.text.request import Chat, Prompt, Shape
from raytok.tokens import Ids, TokenIds


class EncodeBatch(NamedTuple):
    documents: Documents
    shape: Shape


class Decode(NamedTuple):
    ids: Ids
    skip_special_tokens: bool


class Bundle(NamedTuple):
    """Many prompts in one call. The result is all their ids, and where each one's begin."""

    prompts: list[Prompt]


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
        return [core.reference.decode(*payload) for payload in payloads]
    if isinstance(payloads[0], Bundle):
        ids = iter(core.encode_requests([prompt for each in payloads for prompt in each.prompts]))
        bundles = [list(islice(ids, len(bundle.prompts))) for bundle in payloads]
        return [(np.concatenate(rows), [0, *accumulate(map(len, rows))]) for rows in bundles]
    if not isinstance(payloads[0], EncodeBatch):
        return list(map(TokenIds, core.encode_requests(payloads)))
    batches = [payload.documents for payload in payloads]
    rows = core.encode_documents(Documents.concatenate(batches), payloads[0].shape)
    bounds = offsets_of(list(map(len, batches))).tolist()
    return [rows.slice(start, stop).to_arrow() for start, stop in pairwise(bounds)]
