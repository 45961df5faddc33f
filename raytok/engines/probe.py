"""The start-up probe: an engine serves only after it has matched the reference on hard text."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

from raytok.cache import cached_json
from raytok.data.documents import Documents
from raytok.data.rows import Rows
from raytok.engines.base import Engine
from raytok.engines.options import EncodeOptions
from raytok.errors import EngineError
from raytok.loading.reference import Reference
from raytok.settings import Settings

TEXTS = [
    "",
    "The tide's out; they'll WAIT, won'T they? We've 1234567 shells (12.5% of 3,000).",
    "def f(x):\n\tif x >= 0x1F:  # camelCaseHTTPServer\r\n        return {'a/b': [x]}\n\n\n",
    # Whitespace, at the edges and of every kind.
    *(" ", "\n", " a", "a ", "a  1", "a  \n  b \n", "a \t\n\n \r\n  ", "  \u00a0b\u3000\u2028c"),
    "a\x0b\x0c\x1c\x1f\x85 b\u200b\ufeff c",
    "a\x00b\x04c\x7f",
    # Scripts.
    "Çà et là, Straße; İstanbul. Приливы и отливы. Παλίρροια. Thủy triều.",
    "潮汐是海水的周期性涨落。潮の満ち引きとカタカナ123、밀물과 썰물",
    "المد والجزر ١٢٣ גאות ושפל",
    "ज्वार-भाटा ४५६ জোয়ার ভাটা ஓதம் கொண்டு น้ำขึ้นน้ำลง",
    "🌊 👩🏽‍🔬 ½ ² Ⅷ ∑≠ €5 ▁a ▁▁ b",
    # What normalizers change, and what they disagree on.
    *("e\u0301 a\u0323\u0302", "\ufb01 \u212b \uff21", "\u1112\u1161\u11ab", "a\u0897\u0323"),
    # Letters and digits that came with Unicode 15, 16 and 17.
    *("a\U0001e4d0b 1\U0001e4f12", "a\U00010d4ab 1\U00010d412", "a\U000323b0b 1\U00011de02"),
]

ADDED_TOKENS_PER_KIND = 8
MAX_SHARE_LEFT = 0.9


def probe(engine: Engine, reference: Reference, settings: Settings) -> None:
    """Raise an `EngineError` that shows the first text on which the two differ."""
    texts = TEXTS + _added_token_texts(reference.layout["added_tokens"])

    def answer(documents: Documents, options: EncodeOptions) -> Rows:
        """Cached, so that a later start need not load the reference."""
        ask = partial(reference.encode_both_ways, documents.strings)
        rows = cached_json(settings, "probe", f"{reference.key} {documents.strings!a}", ask)
        return options.finish(Rows.from_lists(rows[options.split_special_tokens]))

    left: list[str] = []

    def fallback(documents: Documents, options: EncodeOptions, reasons: Iterable[str]) -> Rows:
        left.extend(documents.strings)
        if sum(map(len, left)) > sum(map(len, texts)) * MAX_SHARE_LEFT:
            raise EngineError(f"it left most of the probe undone: {', '.join(reasons)}")
        return answer(documents, options)

    for options in EncodeOptions(*reference.frame), EncodeOptions(split_special_tokens=True):
        left.clear()
        actual = engine.encode(Documents.of(texts), options, fallback)
        wanted = answer(Documents.of(texts), options)
        for text, ids, expected in zip(texts, actual, wanted, strict=True):
            if not np.array_equal(ids, expected):
                raise EngineError(
                    f"it failed the probe: {text!a} gives {ids.tolist()}, "
                    f"the reference {expected.tolist()}"
                )


def _added_token_texts(added_tokens: list[dict[str, Any]]) -> list[str]:
    """Tokens of each combination of flags, set as chat templates and careless users set them."""
    kinds: dict[tuple[bool, ...], list[str]] = {}
    for token in added_tokens:
        flags = tuple(value for value in token.values() if isinstance(value, bool))
        kinds.setdefault(flags, []).append(token["content"])
    tokens = [token for kind in kinds.values() for token in kind[:ADDED_TOKENS_PER_KIND]]
    return [
        f"{token}user\n\nHi {token} x{token}{other}y  {other}\n{token[:-1]} \u00e9{token}"
        for token, other in zip(tokens, reversed(tokens), strict=True)
    ]
