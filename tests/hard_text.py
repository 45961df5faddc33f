"""Seeded text that is hard on tokenizers."""

import random

FRAGMENTS = [
    *("the", "tide", " sea", " Sea", "HTTP", "camelCase", "a", "b", "s", "x", "ab", " a", "_", "é"),
    *("'s", "'T", "'re", "'ll", "'", "ſ", "K", "ß"),
    *(" ", " ", " ", "  ", "    ", "\n", "\n\n", "\r\n", "\r", "\t", " \n ", "\u00a0", "\u3000"),
    *("\x85", "\u2028", "\u180e", "\u200b", "\ufeff", "\x00", "\x04", "\x1c", "\x0b"),
    *("0", "12", "345", "67890", "²", "½", "٣", "Ⅷ", "１"),
    *(".", ",", "!?", "/", "//", "<", ">", "|", "=", "-", "[", "]", "$", "…", "。", "▁", "▁▁"),
    *("潮", "海水", "カタ", "の", "한", "прилив", "المد", "น้ำ", "ভা", "கொ", "क़", "🌊", "👩🏽‍🔬"),
    *("\u0301", "\u0323", "\u0338", "\u09be", "\u09c7", "\u1112", "\u1161", "\u11ab", "\u0897"),
    *("\u212b", "ﬁ", "\U000323b0", "\U00011de0", "\U0010ffff"),
]

_WORDS = [
    "the",
    "tide",
    "comes",
    "in",
    "and",
    "goes",
    "out",
    "twice",
    "a",
    "day",
    "over",
    "the",
    "sand",
    "where",
    "small",
    "boats",
    "wait",
]


def hard_texts(count, extra=(), seed=0, longest=24):
    """`extra` is a tokenizer's added tokens. They appear whole and cut short."""
    generator = random.Random(seed)
    tokens = [part for token in extra for part in (token, token, token[:-1], token[1:])]

    def fragment():
        return generator.choice(tokens if tokens and generator.random() < 0.2 else FRAGMENTS)

    return ["".join(fragment() for _ in range(generator.randrange(longest))) for _ in range(count)]


def prose(characters, seed=0):
    generator = random.Random(seed)
    words = generator.choices(_WORDS, k=characters // 3 + 1)
    return " ".join(w + ".\n" if generator.random() < 0.1 else w for w in words)[:characters]


def added_tokens(oracle, limit=12):
    tokens = [token.content for _, token in sorted(oracle.get_added_tokens_decoder().items())]
    blank = [token for token in tokens if not token.replace("▁", " ").strip()]
    return [*tokens[: limit // 2], *tokens[-limit // 2 :], *blank[::9]]
