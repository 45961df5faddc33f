import random
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import pytest

import raytok
from tests.assets import expected, field_report, loaded, oracle
from tests.hard_text import added_tokens, hard_texts, prose
from tests.small_tokenizers import small


def load(name="plain", **settings):
    """It caches shorter prompts than would pay, which keeps these tests quick."""
    with patch("raytok.core.core.MIN_PROMPT_CHARACTERS", 2048):
        return raytok.Tokenizer.load(small(name), settings=raytok.Settings(**settings))


def encoded_bytes(tokenizer, text):
    before = sum(tokenizer.metrics()["bytes"].values())
    tokenizer.encode(text)
    return sum(tokenizer.metrics()["bytes"].values()) - before


@pytest.mark.parametrize("name", ["stripping", "nfc", "prepend", "prefix space", "metaspace first"])
@pytest.mark.parametrize("budget", [60_000, 10_000_000])
@pytest.mark.slow
def test_warm_equals_cold_and_concurrent_equals_alone_under_every_option(name, budget):
    tokenizer, generator = load(name, prompt_cache_bytes=budget), random.Random(0)
    turns = hard_texts(200, added_tokens(oracle(small(name)), 20), longest=300)
    texts, calls = [prose(2500)], []
    for turn in turns:  # grow an earlier prompt, or branch off near its end or anywhere
        earlier = generator.choice(texts[-8:])
        keep = generator.choice(
            [len(earlier), len(earlier) - generator.randrange(140), generator.randrange(2048, 9000)]
        )
        texts.append(earlier[:keep] + turn)
        flags = [generator.random() < 0.3 for _ in range(2)]
        calls.append(dict(zip(("add_special_tokens", "split_special_tokens"), flags, strict=True)))

    with ThreadPoolExecutor(3) as threads:
        results = list(
            threads.map(lambda text, options: tokenizer.encode(text, **options), texts, calls)
        )
    for text, options, ids in zip(texts, calls, results, strict=False):
        assert [ids] == expected(small(name), [text], **options)
    assert 0 < tokenizer.metrics()["cache"]["prompt"]["bytes"] <= budget

    # How often threads hit depends on their timing. Alone, it does not.
    alone = load(name, prompt_cache_bytes=budget)
    assert [alone.encode(t, **options) for t, options in zip(texts, calls, strict=False)] == results
    merges_across_spaces = name in ("prepend", "metaspace first")  # which leaves few safe cuts
    assert alone.metrics()["cache"]["prompt"]["hits"] > (10 if merges_across_spaces else 150)


def test_what_follows_a_cached_cut_can_undo_it():
    tokenizer, text = load("nfc"), prose(3000)
    tokenizer.encode(text)
    for end in range(len(text) - 135, len(text) - 110):
        for tail in ("\u0301", "", "  x", "<l>"):
            assert [tokenizer.encode(text[:end] + tail)] == expected(
                small("nfc"), [text[:end] + tail]
            )


def test_a_growing_conversation_encodes_only_its_end_and_stays_in_few_chunks():
    tokenizer, text = load(), prose(5000)
    tokenizer.encode(text)
    for turn in range(100):
        text += prose(1000, seed=turn)
        assert encoded_bytes(tokenizer, text) < 1200
    assert tokenizer.metrics()["cache"]["prompt"]["bytes"] < 4 * len(text)


def test_conversations_come_to_share_their_system_prompt():
    tokenizer, system = load(), prose(20_000)
    costs = [encoded_bytes(tokenizer, system + prose(300, seed)) for seed in range(1, 8)]
    assert costs[0] > 20_000 and costs[-1] < 3500


def test_a_flood_of_prompts_does_not_evict_chats():
    tokenizer = load(prompt_cache_bytes=50_000, chat_cache_bytes=50_000)
    chat = {
        "messages": [{"role": "user", "content": prose(5000)}],
        "chat_template": "{{ messages }}",
    }
    tokenizer.encode_chat(**chat)
    for seed in range(50):
        tokenizer.encode(prose(5000, seed))
    tokenizer.encode_chat(**chat)
    assert tokenizer.metrics()["cache"]["chat"]["hits"] == 1


@pytest.mark.parametrize(("engine", "least"), [("cpu", 32_768), ("reference", 2048)])
def test_a_prompt_is_cached_from_the_size_at_which_that_pays(engine, least):
    tokenizer = raytok.Tokenizer.load(small("plain"), engine)
    for size, hits in (least - 1, 0), (least, 1):
        text = prose(2 * size)[:size]
        assert [tokenizer.encode(text), tokenizer.encode(text)] == expected(
            small("plain"), [text] * 2
        )
        assert tokenizer.metrics()["cache"]["prompt"]["hits"] == hits


def test_batches_and_a_budget_of_zero_leave_the_cache_alone():
    batched, off = load(), load(prompt_cache_bytes=0)
    batched.encode_batch([prose(5000)])
    off.encode(prose(5000))
    assert not any(t.metrics()["cache"]["prompt"]["misses"] for t in (batched, off))


@pytest.mark.parametrize("filler", ["", "<|eot_id|>Be brief." * 1800], ids=len)
def test_a_warm_cache_never_repeats_bos(filler):
    report, tokenizer = (
        field_report("prefix_cache_bos"),
        loaded(field_report("prefix_cache_bos")["tokenizer"]),
    )
    [extra] = expected(tokenizer._core.spec.name, [filler], False)
    for call, wanted in zip(report["input"]["calls"], report["expected"], strict=True):
        text = call["text"].replace("<|eot_id|>", filler + "<|eot_id|>", 1)
        at = wanted.index(128009)
        ids = tokenizer.encode(text, add_special_tokens=call["add_special_tokens"])
        assert ids == wanted[:at] + extra + wanted[at:]
