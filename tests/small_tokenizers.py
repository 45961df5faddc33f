"""Small BPE tokenizers, trained here, with the pipelines that the real ones in `assets` lack."""

import json
import tempfile
from functools import cache
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, processors, trainers
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre

from tests.hard_text import hard_texts, prose

_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"

# Patterns that published tokenizers use, then some that try the rest of the syntax.
PATTERNS = {
    "tekken": rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
    rf"|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",
    "qwen3.5": r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    rf"| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}",
    "cl100k": r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+"
    r"| ?[^\s\p{L}\p{N}]++[\r\n]*+|\s++$|\s*[\r\n]|\s+(?!\S)|\s",
    "han": rf"[\p{{Han}}]+|[\p{{L}}&&[^\p{{Han}}]]+|\p{{N}}{{1,3}}|{_SPACES}",
    "bloom": r" ?[^(\s|[.,!?…。])]+",
    "line ends": r"\s+$|\w+",
    "lazy": r"<.+?>|a{2}?b|\d{2,}|[xs]{,2}\.|(the|th)e?(?=\s)|\s\z",
}


def byte_level(use_regex=False, add_prefix_space=False):
    return pre.ByteLevel(add_prefix_space=add_prefix_space, use_regex=use_regex)


def split(pattern, behavior="isolated", invert=False):
    return pre.Split(Regex(pattern), behavior, invert)


def token(content, **flags):
    return AddedToken(content, **{"normalized": False} | flags)


PLAIN = [token("<s>", special=True), token("</s>", special=True), token("<think>")]
STRIPPING = [
    *PLAIN,
    token("<l>", lstrip=True, special=True),
    token("<r>", rstrip=True),
    token("<b>", lstrip=True, rstrip=True, normalized=True),
    token("\n\n"),
    token("   ", normalized=True),
]
WORDS = [*PLAIN, token("ab", single_word=True), token("tide", single_word=True, normalized=True)]
OVERLAPPING = [
    *PLAIN,
    *(token("foo<", normalized=True), token("<x>"), token("aa"), token("aaa"), token("ab<")),
    token("<s><think>", special=True),
    token("潮海", normalized=True, special=True),
]
NORMALIZED = [
    token("<s>", special=True, normalized=True),
    token("a b", normalized=True),
    token("<t>"),
]

_SPACE_MARK = norm.Replace(" ", "▁")
_LEGACY = norm.Sequence([norm.Prepend("▁"), _SPACE_MARK])

# Name: normalizer, pre-tokenizers, added tokens. Without `ByteLevel`, a model has byte fallback.
RECIPES = {
    **{name: (None, [split(pattern), byte_level()], PLAIN) for name, pattern in PATTERNS.items()},
    "plain": (None, [byte_level(True)], PLAIN),
    "stripping": (None, [byte_level(True)], STRIPPING),
    "single word": (None, [byte_level(True)], WORDS),
    "overlapping": (None, [byte_level(True)], OVERLAPPING),
    "prefix space": (None, [byte_level(True, True)], STRIPPING),
    "prefix each piece": (None, [split(r"\p{N}"), byte_level(True, True)], PLAIN),
    "nfc": (norm.NFC(), [byte_level(True)], [*STRIPPING, token("e\u0301x", normalized=True)]),
    "nfkc": (norm.NFKC(), [byte_level(True)], PLAIN),
    "inverted": (None, [split(PATTERNS["han"], "removed", True), byte_level()], PLAIN),
    "removed": (None, [split(r"\s+", "removed"), byte_level()], PLAIN),
    "merged": (
        None,
        [split(r"[.,]", "merged_with_previous"), split(r"\s", "merged_with_next"), byte_level()],
        PLAIN,
    ),
    "merged inverted": (None, [split(r"\w+", "merged_with_next", True), byte_level()], PLAIN),
    "digits": (None, [pre.Digits(True), byte_level(True)], PLAIN),
    "digits, stripping": (None, [pre.Digits(True), byte_level(True)], STRIPPING),
    "digits in tokens": (None, [pre.Digits(True), byte_level(True)], [*PLAIN, token("<1²>")]),
    "falcon": (
        None,
        [pre.Punctuation("contiguous"), byte_level(True), pre.Digits(), split("[0-9][0-9][0-9]")],
        PLAIN,
    ),
    "prepend": (_LEGACY, [], STRIPPING[:5]),
    "prepend, normalized tokens": (_LEGACY, [], NORMALIZED),
    "replace": (_SPACE_MARK, [], [*STRIPPING, token("▁▁")]),
    "metaspace first": (None, [pre.Metaspace(prepend_scheme="first", split=False)], STRIPPING),
    "metaspace always": (None, [pre.Metaspace(prepend_scheme="always", split=True)], WORDS),
    "metaspace never": (None, [pre.Metaspace(prepend_scheme="never", split=True)], PLAIN),
    "whitespace, metaspace": (None, [pre.WhitespaceSplit(), pre.Metaspace()], PLAIN),
    "whitespace": (None, [pre.Whitespace()], PLAIN),
}


@cache
def small(name, **model_options):
    """The folder of the tokenizer that `RECIPES[name]` describes."""
    normalizer, pre_tokenizers, added = RECIPES[name]
    is_byte_level = any(isinstance(step, pre.ByteLevel) for step in pre_tokenizers)
    layout = json.loads(_trained(is_byte_level))
    layout["model"] |= model_options
    tokenizer = Tokenizer.from_str(json.dumps(layout))
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = pre.Sequence(pre_tokenizers) if pre_tokenizers else None
    for each in added:
        (tokenizer.add_special_tokens if each.special else tokenizer.add_tokens)([each])
    frame = [("<s>", tokenizer.token_to_id("<s>"))]
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A <s> <s>", special_tokens=frame)
    folder = Path(tempfile.mkdtemp(prefix="tokenizer", dir=Path.home()))
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@cache
def _trained(is_byte_level):
    """Trained on whole lines, so that a wrong split shows as a merge across it."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = None if is_byte_level else _SPACE_MARK
    tokenizer.pre_tokenizer = byte_level() if is_byte_level else None
    trainer = trainers.BpeTrainer(
        vocab_size=3000 if is_byte_level else 900,
        initial_alphabet=pre.ByteLevel.alphabet() if is_byte_level else [],
        show_progress=False,
    )
    texts = hard_texts(3000, seed=99) + [prose(40, seed) for seed in range(100)]
    tokenizer.train_from_iterator([t.replace("🌊", "").replace("\x04", "") for t in texts], trainer)
    tokenizer.decoder = decoders.ByteLevel() if is_byte_level else None
    layout = json.loads(tokenizer.to_str())
    if not is_byte_level:
        vocabulary = layout["model"]["vocab"]
        for text in ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256))]:
            vocabulary[text] = len(vocabulary)
        layout["model"] |= {"byte_fallback": True, "unk_token": "<unk>", "fuse_unk": True}
    return json.dumps(layout)


def edited(folder, target, change):
    """A copy of a tokenizer, after `change` has altered its JSON in place."""
    layout = json.loads((folder / "tokenizer.json").read_text())
    change(layout)
    (target / "tokenizer.json").write_text(json.dumps(layout))
    return target
