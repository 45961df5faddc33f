"""`test_real_tokenizers.py` checks that a stream adds up to `decode`. These are the edges."""

import codecs
import json
import random

import pytest
import tokenizers

import raytok
from raytok import InputError, SettingsError
from raytok.loading.byte_level import BYTE_CHARACTERS
from tests.assets import expected, field_report, folder, loaded, oracle

WORDS = [
    *("lo", "w</w>", "tide</w>", "</w>", "a</w>b", "▁", "▁a", "▁▁", "##b", "##", " ", " a ", "a"),
    *(".", "'", "s", "n't", "do", "not", "|", "<pad>", "Ġ", "Ġa", "ab", "é", "<s>", "<0x20>"),
]
CHARACTERS = [["<0xC3>", "<0xA9>"], ["<0xF0>", "<0x9F>", "<0x8C>", "<0x8A>"], ["Ã", "©"]]
"""Each only makes text together."""
DECODERS = [
    {"type": "BPEDecoder", "suffix": "</w>"},
    {"type": "ByteFallback"},
    {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False},
    {"type": "Fuse"},
    *(
        {"type": "CTC", "pad_token": "<pad>", "word_delimiter_token": "|", "cleanup": c}
        for c in (True, False)
    ),
    *({"type": "Metaspace", "replacement": "▁", "prepend_scheme": s} for s in ("always", "never")),
    *(
        {"type": "Replace", "pattern": p, "content": " "}
        for p in ({"String": "▁"}, {"String": "aa"}, {"Regex": "a+$"})
    ),
    *({"type": "Strip", "content": " ", "start": a, "stop": 0} for a in (1, 2)),
    {"type": "Strip", "content": "b", "start": 0, "stop": 1},
    *({"type": "WordPiece", "prefix": "##", "cleanup": c} for c in (True, False)),
]


def with_decoders(path, decoders):
    tokens = [*WORDS, *(token for character in CHARACTERS for token in character)]
    model = tokenizers.models.WordLevel({token: n for n, token in enumerate(tokens)}, "a")
    (tokenizer := tokenizers.Tokenizer(model)).add_special_tokens(["<s>"])
    decoder = {"type": "Sequence", "decoders": decoders} if decoders else None
    text = json.dumps(json.loads(tokenizer.to_str()) | {"decoder": decoder})
    (path / "tokenizer.json").write_text(text)
    return raytok.Tokenizer.load(path, "reference"), tokenizers.Tokenizer.from_str(text)


def test_a_word_suffix_streams_as_it_decodes_and_without_delay(tmp_path):
    tokenizer, reference = with_decoders(tmp_path, DECODERS[:1])
    ids, streamer = list(map(reference.token_to_id, WORDS[:3])), tokenizer.streamer()
    assert "".join(map(streamer.put, ids)) == reference.decode(ids) == "low tide"


@pytest.mark.slow
def test_the_pieces_add_up_to_decode_under_any_chain_of_decoders(tmp_path):
    generator = random.Random(0)
    chains = [[], *([each] for each in DECODERS)]
    chains += [generator.choices(DECODERS, k=generator.randint(2, 4)) for _ in range(250)]
    for chain in chains:
        tokenizer, reference = with_decoders(tmp_path, chain)
        for _ in range(20):
            units = generator.choices([[word] for word in WORDS] + CHARACTERS, k=8)
            units.insert(at := generator.randrange(8), units[at])  # CTC drops repeats
            ids = [reference.token_to_id(token) for unit in units for token in unit]
            skip = generator.random() < 0.3
            try:
                wanted = reference.decode(ids, skip)
            except BaseException:  # Strip panics on a token that is all stripped
                continue
            streamer = tokenizer.streamer(skip_special_tokens=skip)
            assert "".join(map(streamer.put, ids)) + streamer.finish() == wanted, (chain, units)


def test_only_text_that_might_begin_a_stop_string_is_held_back():
    tokenizer = loaded("gpt2")
    streamer = tokenizer.streamer(stop=["</answer>"])
    pieces = [streamer.put(tokenizer.encode(text)) for text in ("six </", "b> </ans")]
    assert pieces == ["six ", "</b> "] and not streamer.stopped
    assert streamer.put(tokenizer.encode("wer> more")) == "" and streamer.stopped
    assert streamer.put(tokenizer.encode("more")) + streamer.finish() == ""

    unfinished = tokenizer.streamer(tokenizer.encode("</ans"), stop="</answer>")
    assert unfinished.put(tokenizer.encode("wer></")) == "wer>"
    assert unfinished.finish() == "</" and not unfinished.stopped
    with pytest.raises(SettingsError, match="not empty"):
        tokenizer.streamer(stop=[""])


@pytest.mark.parametrize("at_once", [False, True])
@pytest.mark.parametrize(
    ("text", "stops", "kept", "found"),
    [
        ("Six<|im_end|> on", ["<|im_end|>"], "Six", "<|im_end|>"),
        ("Six\n<|im_start|>user on", ["\n<|im_start|>user"], "Six", "\n<|im_start|>user"),
        ("Six<|im_end|> on", ["<|im_end|>!"], "Six on", None),
        ("At six<|im_end|> ten on", ["six ten"], "At ", "six ten"),
        ("one two three four", ["one two three", "two"], "one ", "two"),
    ],
)
def test_the_stop_string_that_ends_first_wins_even_if_its_tokens_are_skipped(
    text, stops, kept, found, at_once
):
    [ids] = expected(folder("smollm2"), [text])
    streamer = loaded("smollm2").streamer(skip_special_tokens=True, stop=stops)
    streamed = streamer.put(ids) if at_once else "".join(map(streamer.put, ids))
    assert (streamed + streamer.finish(), streamer.stop_string) == (kept, found)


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
