"""Encodes one large request on several cores, which idle workers on the same node have lent."""

from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np

from raytok.core.core import Core
from raytok.data.documents import Documents
from raytok.data.rows import Rows
from raytok.engines.options import EncodeOptions
from raytok.errors import InputError
from raytok.settings import MAX_DEFAULT_THREADS

_lent_threads = ThreadPoolExecutor(MAX_DEFAULT_THREADS, "raytok-lent")
"""They are kept, because a new thread's memory is new too, and each page of that faults."""


def encode_spread(core: Core, documents: Documents, options: EncodeOptions, cores: int) -> Rows:
    """The ids of `core.encode_documents`. A document that is over a core's share is divided at
    safe cuts."""
    if cores == 1:
        return core.encode_documents(documents, options)
    share_bytes = documents.nbytes // cores + 1
    try:
        runs = [documents.slice(*run) for run in documents.runs(share_bytes)]
        divided = [_divide(core, run, share_bytes) for run in runs]
        tasks = [
            (part, options if len(parts) == 1 else options.bare)
            for parts in divided
            for part in parts
        ]
        others = _lent_threads.map(lambda task: core.encode_documents(*task), tasks[1:])
        encoded = iter([core.encode_documents(*tasks[0]), *others])
        batches = [_join(list(islice(encoded, len(parts))), options) for parts in divided]
    except InputError:
        return core.encode_documents(documents, options)  # raises again, with the caller's numbers
    return batches[0] if len(batches) == 1 else Rows.concatenate(batches)


def _divide(core: Core, run: Documents, share_bytes: int) -> list[Documents]:
    if len(run) > 1 or not (cuts := core.cascade.cuts):
        return [run]
    if cuts.gap:  # what is left out at a cut must really be a space
        run.check_utf8()
    spans = list(cuts.divide(run.utf8, share_bytes + share_bytes // 64))
    core.cascade.count(core.engine, bytes=cuts.gap * (len(spans) - 1))
    return [Documents(run.utf8[a:b], np.array([0, b - a])) for a, b in spans]


def _join(parts: list[Rows], options: EncodeOptions) -> Rows:
    if len(parts) == 1:
        return parts[0]
    return Rows.one(options.join([part.ids for part in parts], spares_bos=False))
