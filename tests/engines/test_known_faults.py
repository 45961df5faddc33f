"""Small tokenizers that are easy to get wrong: in each engine, and in the safe cuts."""

import itertools

import pytest
from tokenizers import Regex, Tokenizer, models
from tokenizers import pre_tokenizers as pre

import raytok
from tests.assets import assert_same, expected, settings_for, share_of
from tests.engines.test_random_tokenizers import check_cuts
from tests.small_tokenizers import edited, small, token

EMULATED = settings_for("emulator")


def every_text(alphabet, longest=5):
    return ["".join(t) for n in range(longest + 1) for t in itertools.product(alphabet, repeat=n)]


def joining(alphabet, **options):
    """Has a token for every two characters, so that a wrong split shows."""
    pairs = list(itertools.product(alphabet, repeat=2))
    vocabulary = {text: i for i, text in enumerate([*alphabet, *map("".join, pairs)])}
    return Tokenizer(models.BPE(vocabulary, pairs, **options))


def check(reference, folder, texts):
    """With the kernels on top too, whether they serve it or pass it down."""
    reference.save(str(folder / "tokenizer.json"))
    wanted = expected(folder, texts)
    cpu = raytok.Tokenizer.load(folder, "cpu")
    assert share_of("cpu", cpu, lambda: assert_same(cpu.encode_batch(texts), wanted, texts)) == 1
    assert_same(raytok.Tokenizer.load(folder, settings=EMULATED).encode_batch(texts), wanted, texts)
    if cuts := cpu._core.cascade.cuts:
        check_cuts(cuts, reference, texts[::-7])


@pytest.mark.parametrize("behavior", ["isolated", "removed", "merged_with_next"])
@pytest.mark.parametrize(
    ("pattern", "alphabet"),
    [(r"\s+$", "ab\t\n"), (r"^\s+", "a \n"), ("(?m:.)", "a\n"), (r"\w+|[^\w\s]+", "a!² ")],
)
@pytest.mark.slow
def test_anchors_flags_and_classes_mean_what_they_mean_to_the_reference(
    tmp_path, pattern, alphabet, behavior
):
    reference = joining(alphabet)
    reference.pre_tokenizer = pre.Split(Regex(pattern), behavior)
    check(reference, tmp_path, every_text(alphabet))


def test_with_no_unknown_token_merges_cross_a_character_that_is_dropped(tmp_path):
    reference = joining("ab ")
    assert reference.encode("a潮b").tokens == ["ab"]
    check(reference, tmp_path, every_text("ab 潮x"))


@pytest.mark.parametrize("content", [" ", "\n", "  "])
def test_an_added_token_of_whitespace_may_strip_and_be_a_single_word(tmp_path, content):
    reference = joining("ab. \n")
    reference.add_tokens([token(content, lstrip=True, rstrip=True, single_word=True)])
    texts = []
    for text in every_text("a. \n"):
        try:
            reference.encode(text)
        except BaseException:  # it panics where two such tokens strip each other
            continue
        texts.append(text)
    check(reference, tmp_path, texts)


@pytest.mark.parametrize("engine", ["cpu", "cuda"])
def test_a_vocabulary_may_have_an_empty_token(tmp_path, engine):
    def add_empty(layout):
        layout["model"]["vocab"][""] = 4000

    path, texts = edited(small("plain"), tmp_path, add_empty), every_text("the ")
    tokenizer = raytok.Tokenizer.load(path, engine, settings=EMULATED)
    assert_same(tokenizer.encode_batch(texts), expected(path, texts), texts)
    assert tokenizer.decode([4000]) == ""
