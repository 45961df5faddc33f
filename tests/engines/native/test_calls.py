"""How the engine is called: the forms of text, threads and forks."""

import itertools
import multiprocessing
import random
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest

import raytok
from raytok import InputError
from tests.assets import assert_same, expected, in_own_process, sample
from tests.hard_text import hard_texts, prose
from tests.small_tokenizers import small

RECIPES = ["stripping", "prepend", "nfc"]


def load(name="stripping", **settings):
    return raytok.Tokenizer.load(small(name), "cpu", settings=raytok.Settings(**settings))


def large_batch(seed=0):
    """Many windows of short documents, some that are longer than a task, and empty ones."""
    giant = "".join(hard_texts(9000, ["<s>", "<r>"], seed))
    return [*hard_texts(4000, seed=seed), giant, "", "", prose(150_000, seed), *[""] * 9000]


@pytest.mark.parametrize("widest", ["z", "é", "潮", "🌊"])
def test_strings_of_every_width_and_length_are_read_in_place(widest):
    tokenizer = load()
    texts = [prose(n)[:at] + widest + prose(n)[at:] for n in range(70) for at in (0, n // 2, n)]
    sizes = list(map(sys.getsizeof, texts))
    batch, each = tokenizer.encode_batch(texts), list(map(tokenizer.encode, texts))
    assert list(map(sys.getsizeof, texts)) == sizes  # a cached copy in UTF-8 would count
    assert_same(batch, expected(small("stripping"), texts), texts)
    assert_same(each, batch.to_pylist(), texts)


def test_a_long_prompt_is_left_with_no_copy_either():
    text = "潮 " + prose(100_000)
    size = sys.getsizeof(text)
    load().encode(text)
    assert sys.getsizeof(text) == size


def test_bytes_are_refused_exactly_when_they_are_not_utf8():
    tokenizer, generator = load(), random.Random(0)
    edges = [
        0x61,
        0x7F,
        0x80,
        0x8F,
        0x90,
        0x9F,
        0xA0,
        0xBF,
        0xC1,
        0xC2,
        0xE0,
        0xED,
        0xEF,
        0xF0,
        0xF4,
    ]
    tails = [0x61, 0x80, 0xBF, 0xF5, 0xFF]
    for middle in itertools.product(edges, edges, tails, tails):
        before, after = generator.choice([0, 13, 15, 77, 79, 140]), generator.choice([0, 0, 1, 90])
        content = b"x" * before + bytes(middle[: generator.randint(2, 4)]) + b"y" * after
        batch = pa.array([b"fine", content])
        if content.decode(errors="ignore").encode() == content:
            assert len(tokenizer.encode_batch(batch)) == 2
        else:
            with pytest.raises(InputError, match="item 1 is not valid UTF-8"):
                tokenizer.encode_batch(batch)


def test_bad_text_deep_in_a_large_batch_is_named_and_the_engine_goes_on():
    tokenizer, texts = load(threads=3), large_batch()
    with pytest.raises(InputError, match=f"item {len(texts)} has a lone surrogate"):
        tokenizer.encode_batch([*texts, prose(90_000) + "\udc80", *texts])
    assert_same(tokenizer.encode_batch(texts), expected(small("stripping"), texts), texts)


@pytest.mark.parametrize("name", sample(RECIPES, 6))
def test_the_number_of_threads_changes_no_id_and_no_count(name):
    texts = large_batch()
    wanted = expected(small(name), texts)
    for threads in (1, 2, 7):
        tokenizer = load(name, threads=threads)
        assert_same(tokenizer.encode_batch(texts), wanted, texts)
        assert_same(tokenizer.encode_batch(pa.array(texts)), wanted, texts)
        assert tokenizer.metrics()["bytes"]["cpu"] == 2 * len("".join(texts).encode())


def test_many_more_threads_than_encoders_share_a_tokenizer():
    tokenizer, texts = load(threads=2), large_batch()[3500:4004]
    wanted = expected(small("stripping"), texts)

    def work(turn):
        assert_same(tokenizer.encode_batch(texts), wanted, texts)
        assert_same(map(tokenizer.encode, texts[turn::40]), wanted[turn::40], texts[turn::40])

    with ThreadPoolExecutor(40) as threads:
        list(threads.map(work, range(40)))


def test_ids_stay_right_when_the_chunk_cache_overflows():
    tokenizer, generator = load("plain", threads=1), random.Random(0)
    words = [" " + "".join(generator.choices("qzxjkvw", k=n % 60 + 8)) for n in range(90_000)]
    texts = ["".join(words[at : at + 100]) for at in range(0, len(words), 100)]
    first = tokenizer.encode_batch(texts)  # its ids are more than the cache has room for
    assert first == tokenizer.encode_batch(texts)
    assert_same(first[::9], expected(small("plain"), texts[::9]), texts[::9])


@pytest.mark.parametrize("threads", [1, 2])
def test_a_signal_ends_a_call_that_would_take_long(threads):
    tokenizer, text = load(threads=threads), prose(2**20)
    texts = [text] * 1000 + ["\udc80"]  # which is refused if the call gets to its end
    before = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
    try:
        with pytest.raises(KeyboardInterrupt) as caught:
            tokenizer.encode_batch(texts)
        assert caught.value.__context__ is None
    finally:
        signal.signal(signal.SIGVTALRM, before)
    assert tokenizer.encode_batch(["ok"]).to_pylist() == expected(small("stripping"), ["ok"])


@pytest.mark.slow
def test_a_child_that_is_forked_during_another_threads_first_chat_renders_one_too():
    output, _ = in_own_process(
        "import os, signal, sys, threading",
        f"tokenizer = raytok.Tokenizer.load({str(small('plain'))!r})",
        "messages = [{'role': 'user', 'content': ''}]",
        "chat = lambda: tokenizer.render_chat(messages, chat_template='{{ 7 }}')",
        "under_way, forked = threading.Event(), threading.Event()",
        "def pause(event, arguments):",
        "  if event == 'import' and arguments[0] == 'jinja2.lexer' and not under_way.is_set():",
        "    under_way.set(), forked.wait(0.5)",
        "sys.addaudithook(pause)",
        "threading.Thread(target=chat).start()",
        "assert under_way.wait(60)",
        "if not os.fork(): signal.alarm(20), os._exit(int(chat()))",
        "forked.set(), print(os.waitstatus_to_exitcode(os.wait()[1]))",
    )
    assert output == "7"


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.slow
def test_a_child_that_is_forked_while_every_encoder_is_busy_encodes_quietly(capfd):
    tokenizer, texts = load(threads=2), large_batch()
    wanted, stop = expected(small("stripping"), texts), threading.Event()

    def keep_busy():
        while not stop.is_set():
            tokenizer.encode_batch(texts)
            tokenizer.encode(texts[4003])  # through the prefix cache, and its lock

    def in_child():
        assert tokenizer.encode_batch(texts).to_pylist() == wanted
        assert [tokenizer.encode(texts[row]) for row in (1, 4003)] == [wanted[1], wanted[4003]]

    with ThreadPoolExecutor(6) as threads:
        busy = [threads.submit(keep_busy) for _ in range(6)]
        try:
            for _ in range(8):
                child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
                child.start()
                child.join()
                assert child.exitcode == 0
        finally:
            stop.set()
    assert [thread.result() for thread in busy] == [None] * 6
    assert capfd.readouterr().err == ""
