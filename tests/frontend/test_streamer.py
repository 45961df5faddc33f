"""`test_real_tokenizers.py` checks that a stream adds up to `decode`. These are the edges."""

import codecs
import random

import pytest

from raytok import InputError
from raytok.loading.byte_level import BYTE_CHARACTERS
from tests.assets import field_report, folder, loaded, oracle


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


def test_a_stream_holds_back_no_more_than_a_character_even_of_invalid_bytes():
    tokenizer, generator = loaded("gpt2"), random.Random(0)
    ids = [oracle(folder("gpt2")).token_to_id(character) for character in BYTE_CHARACTERS]
    streamer, obvious = tokenizer.streamer(), codecs.getincrementaldecoder("utf-8")("replace")
    streamed = decoded = ""
    for byte in generator.choices(range(0x70, 0x100), k=5000):
        streamed += streamer.put(ids[byte])
        decoded += obvious.decode(bytes([byte]))
        assert streamed.startswith(decoded)
    assert streamed + streamer.finish() == decoded + obvious.decode(b"", final=True)
