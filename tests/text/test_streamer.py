"""`test_real_tokenizers.py` checks that a stream adds up to `decode`. These are the edges."""

import pickle
import random

import pytest

from raytok import InputError
from tests.assets import field_report, loaded


def test_the_space_after_the_prompt_is_kept():
    report = field_report("stream_space")
    streamer = loaded(report["tokenizer"]).streamer(report["input"]["prompt_ids"])
    assert streamer.put(report["input"]["ids"]) + streamer.finish() == report["expected"]


def test_an_invalid_byte_does_not_raise():
    report = field_report("stream_invalid_utf8")
    streamer = loaded(report["tokenizer"]).streamer()
    text = "".join(map(streamer.put, report["input"]["ids"])) + streamer.finish()
    assert text.endswith("\ufffd ok")


@pytest.mark.parametrize("name", ["gpt2", "llama2"])
def test_a_character_that_the_prompt_began_is_emitted_whole(name):
    ids = loaded(name).encode("a 🫨")
    streamer = loaded(name).streamer(ids[:-1])
    assert streamer.put(ids[-1:]) == "🫨"
    assert loaded(name).streamer(ids[:-1]).finish() == "\ufffd"


def test_an_unknown_id_is_refused_and_the_stream_goes_on():
    tokenizer = loaded("gpt2")
    ids, streamer = tokenizer.encode("🌊"), tokenizer.streamer()
    streamer.put(ids[0])
    with pytest.raises(InputError, match="id 60000 at position 1"):
        streamer.put([ids[1], 60_000])
    assert streamer.put(ids[1:]) == "🌊"


def test_a_stream_keeps_no_history_even_of_invalid_bytes():
    streamer, generator = loaded("gpt2").streamer(), random.Random(0)
    for _ in range(200):
        streamer.put([generator.randrange(256) for _ in range(500)])
    own_state = {name: value for name, value in vars(streamer).items() if name != "_spellings"}
    assert len(pickle.dumps(own_state)) < 300
