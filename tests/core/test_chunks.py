import random
from itertools import pairwise

import pytest

from raytok import InputError, SettingsError
from tests.assets import expected, folder, loaded, oracle
from tests.hard_text import hard_texts, prose


@pytest.mark.parametrize("name", ["gpt2", "roberta", "bert", "t5", "llama2"])
def test_each_chunk_fits_by_itself_and_together_they_lose_nothing(name):
    draw, reference = random.Random(0), oracle(folder(name))
    for text in [*hard_texts(60, longest=80), "Antidisestablishmentarianism e\u0301 🌊潮" * 9]:
        length, overlap = draw.randint(14, 30), draw.choice([0, 0, 1, 8])
        chunks = loaded(name).chunk(text, length, overlap)
        rows = expected(folder(name), [text[start:stop] for start, stop in chunks])
        assert all(len(row) <= length for row in rows)
        tokens = reference.encode(text, add_special_tokens=False).offsets
        assert not any(a < cut < b for chunk in chunks for cut in chunk for a, b in tokens)
        for (start, stop), (next_start, next_stop) in pairwise(chunks):
            assert start < next_start and stop < next_stop and (overlap or stop <= next_start)
        covered = {at for chunk in chunks for at in range(*chunk)}
        assert not tokens or all(at in covered or c.isspace() for at, c in enumerate(text))


@pytest.mark.parametrize("overlap", [0, 5])
def test_where_every_word_is_a_token_chunks_are_the_references_windows(overlap):
    text, reference = prose(2000), oracle(folder("bert"))
    reference.enable_truncation(32, stride=overlap)
    try:
        first = reference.encode(text)
    finally:
        reference.no_truncation()
    windows = [(row.offsets[1][0], row.offsets[-2][1]) for row in [first, *first.overflowing]]
    assert loaded("bert").chunk(text, 32, overlap) == windows


def test_what_cannot_be_chunked_is_refused():
    assert loaded("bert").chunk("", 8) == loaded("bert").chunk(" \n", 8) == []
    with pytest.raises(InputError, match="characters 1 to 2 cannot be parted"):
        loaded("gpt2").chunk("a🌊", 2)
    with pytest.raises(SettingsError, match="overlap is 6; it must be less than 6"):
        loaded("bert").chunk("a", 8, 6)
    with pytest.raises(SettingsError, match="max_length is 2"):
        loaded("bert").chunk("a", 2)
    with pytest.raises(InputError, match="list, not text"):
        loaded("bert").chunk(["a"], 8)
