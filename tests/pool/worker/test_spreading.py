import pyarrow as pa
import pytest

from raytok import InputError
from raytok.data.documents import Documents
from raytok.engines.options import EncodeOptions
from raytok.pool.client import prompts
from raytok.pool.worker.spreading import encode_spread
from tests.assets import assert_same, expected
from tests.hard_text import hard_texts
from tests.jobs import core_of
from tests.small_tokenizers import small

TEXTS = hard_texts(300, ["<s>", "<l>", "<r>"])
LONG = " and ".join(TEXTS)


@pytest.mark.parametrize("name", ["plain", "prefix space", "prepend"])
def test_a_request_on_several_cores_gets_the_ids_of_one(name):
    core = core_of(source := small(name))
    for texts in [LONG], TEXTS, ["", LONG, *TEXTS[:9], LONG[::-1], ""]:
        for cores in 2, 7:
            core.reset()
            rows = encode_spread(core, Documents.of(texts), EncodeOptions.of(core.spec), cores)
            assert_same(rows, expected(source, texts), texts)
            assert sum(core.metrics()["calls"].values()) >= cores
            assert sum(core.metrics()["bytes"].values()) == len("".join(texts).encode())
    [ids] = expected(source, [LONG], split_special_tokens=True)
    options = EncodeOptions.of(core.spec, True, True, max_length=900, truncation_side="left")
    [cut] = encode_spread(core, Documents.of([LONG]), options, 3)
    assert cut.tolist() == [ids[0], *ids[-899:]]


@pytest.mark.parametrize("name", ["plain", "prepend"])
def test_bad_text_is_named_by_its_place_in_the_whole_request(name):
    core, tides = core_of(small(name)), b"high tide " * 100
    for at in range(490, 530):
        documents = Documents.of(pa.array([b"a", tides[:at] + b"\xff" + tides[at:]]))
        with pytest.raises(InputError, match=f"item 1 is not valid UTF-8 at byte {at} "):
            encode_spread(core, documents, EncodeOptions(), 2)


def test_a_giant_prompt_becomes_its_utf8_or_says_where_it_cannot(monkeypatch):
    monkeypatch.setattr(prompts, "GIANT_CHARACTERS", 10)
    monkeypatch.setattr(prompts, "STEP_CHARACTERS", 7)
    for text in "high tide " * 9, "🌊" * 20, LONG:
        request = prompts.request_for(prompts.read_prompt(text, EncodeOptions()))
        assert (request.data.utf8.tobytes(), request.nbytes) == (text.encode(), len(text.encode()))
    with pytest.raises(InputError, match=r"the prompt has a lone surrogate.* at character 30"):
        prompts.request_for(prompts.read_prompt("é" * 30 + "\ud800", EncodeOptions()))
