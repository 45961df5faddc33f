import numpy as np
import pytest

from raytok.compiler.cuts import Cuts, compile_cuts
from raytok.loading.reference import Reference
from tests.assets import assert_same, expected, folder, loaded, oracle, sample
from tests.hard_text import added_tokens, hard_texts, prose
from tests.small_tokenizers import RECIPES, small


def cuts_of(path):
    return Cuts(compile_cuts(Reference((path / "tokenizer.json").read_text(), "test")))


def check_every_cut(path, cuts):
    texts = sample(hard_texts(1200, added_tokens(oracle(path), 20), seed=3, longest=12), 400)
    places = [(text, cut) for text in texts for cut in cuts.within(text, 0, len(text))]
    for split in (False, True):
        whole, left, right = (
            expected(path, sides, add_special_tokens=False, split_special_tokens=split)
            for sides in zip(*((t, t[:c], t[c + cuts.gap :]) for t, c in places), strict=True)
        )
        assert_same(map(list.__add__, left, right), whole, [f"{t[:c]}✂{t[c:]}" for t, c in places])


@pytest.mark.parametrize("name", [n for n in RECIPES if n not in ("merged inverted", "lazy")])
@pytest.mark.slow
def test_both_sides_of_a_cut_give_the_ids_of_the_whole(name):
    check_every_cut(small(name), cuts_of(small(name)))


def test_no_cut_falls_between_characters_that_have_no_token():
    path = small("replace", byte_fallback=False)
    check_every_cut(path, cuts_of(path))


@pytest.mark.parametrize("name", ["gpt2", "llama2"])
def test_dividing_loses_nothing_and_respects_the_size(name):
    cuts, text = loaded(name)._core.cascade.cuts, prose(5000) + "潮水 é " * 200
    utf8 = np.frombuffer(text.encode(), np.uint8)
    parts = [utf8[start:stop].tobytes().decode() for start, stop in cuts.divide(utf8, 300)]
    assert (" " * cuts.gap).join(parts) == text
    assert max(len(part.encode()) for part in parts) <= 300
    ids = [token for row in expected(folder(name), parts, False) for token in row]
    assert [ids] == expected(folder(name), [text], False)


def test_text_with_no_safe_cut_stays_whole():
    cuts = cuts_of(small("plain"))
    assert list(cuts.divide("a" * 5000, 100)) == [(0, 5000)]
    assert list(cuts.divide("a" * 5000 + " bb", 100)) == [(0, 5000), (5000, 5003)]


def test_isolating_flags_only_the_spans_around_the_places():
    text = "one two three four five six"
    spans = cuts_of(small("plain")).isolate(text, [(5, 5), (6, 6), (20, 20)])
    assert [(text[a:b], odd) for (a, b), odd in spans] == [
        *(("one", False), (" two", True), (" three four", False), (" five", True), (" six", False))
    ]
