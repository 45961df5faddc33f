"""What a worker does with one batch of requests. There is no Ray in it."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from raytok.chat.encoding import encode_all
from raytok.core.core import Core
from raytok.data.documents import Documents
from raytok.data.rows import Rows, offsets_of
from raytok.pool.protocol import Operation, Request
from raytok.pool.worker.spreading import encode_spread
from raytok.tokens import TokenIds


def answer(core: Core, requests: Sequence[Request]) -> list[Any]:
    """Each one's result or exception. Those that can share an engine call do."""
    if len(requests) == 1:
        return _answer_or_isolate(core, requests)
    groups: defaultdict[object, list[int]] = defaultdict(list)
    for index, request in enumerate(requests):
        groups[request.operation, request.options].append(index)
    results: list[Any] = [None] * len(requests)
    for indices in groups.values():
        answers = _answer_or_isolate(core, [requests[index] for index in indices])
        for index, result in zip(indices, answers, strict=True):
            results[index] = result
    return results


def _answer_or_isolate(core: Core, alike: Sequence[Request]) -> list[Any]:
    try:
        if alike[0].operation == "encode_giant" or any(request.cores > 1 for request in alike):
            return [_encode_large(core, request) for request in alike]
        operation = _OPERATIONS[alike[0].operation]
        return operation(core, [request.data for request in alike], alike[0].options)
    except Exception as error:
        if len(alike) == 1:
            return [error]
    return [result for request in alike for result in _answer_or_isolate(core, [request])]


def _encode_large(core: Core, request: Request) -> Any:
    rows = encode_spread(core, request.data, request.options, request.cores)
    return TokenIds(rows.ids) if request.operation == "encode_giant" else rows.to_arrow()


def _encode(core: Core, prompts: list[Any], _: None) -> list[TokenIds]:
    return list(map(TokenIds, encode_all(core, prompts)))


def _encode_bundles(core: Core, bundles: list[Any], options: Any) -> list[Rows]:
    if options:
        return [core.encode_documents(Documents(texts), options) for texts in bundles]
    encoded = (encode_all(core, bundle) for bundle in bundles)
    return [Rows(np.concatenate(each), offsets_of(list(map(len, each)))) for each in encoded]


def _encode_batches(core: Core, batches: list[Documents], options: Any) -> list[Any]:
    rows = core.encode_documents(Documents.concatenate(batches), options)
    bounds = offsets_of(list(map(len, batches))).tolist()
    return [rows.slice(start, stop).to_arrow() for start, stop in pairwise(bounds)]


def _decode(core: Core, rows: list[Any], skip_special_tokens: bool) -> list[str]:
    return [core.decoder.decode(ids, skip_special_tokens) for ids in rows]


_OPERATIONS: dict[Operation, Callable[[Core, list[Any], Any], list[Any]]] = {
    "encode": _encode,
    "encode_bundle": _encode_bundles,
    "encode_batch": _encode_batches,
    "decode": _decode,
    "call": lambda core, calls, _: [call(core) for call in calls],
}
"""Tasks are not batched: each has a thread of its own."""
