"""Holds offsets, pairs, windows and padding against the reference's."""

from contextlib import contextmanager

import pyarrow as pa
import pytest

import raytok
from raytok.core.input_options import InputOptions
from raytok.core.inputs import Inputs
from raytok.data.documents import Documents

FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}


def check_offsets(tokenizer, oracle, texts):
    for split in (False, True):
        oracle.encode_special_tokens = split
        rows = oracle.encode_batch(texts)
        options = InputOptions.of(tokenizer._core.spec, False, True, split)
        inputs = Inputs(tokenizer._core, [Documents.of(pa.array(texts, pa.string()))], options)
        words = inputs.word_ids().tolist()
        for text, row, start in zip(texts, rows, inputs.bounds, strict=False):
            ours = tokenizer.encode_with_offsets(text, split_special_tokens=split)
            assert ours == (row.ids, row.offsets), ascii(text)
            wanted = [-1 if word is None else word for word in row.word_ids]
            assert words[start : start + len(row)] == wanted, ascii(text)


def random_options(random, is_pair):
    max_length = random.choice([None, random.randint(8, 14), random.randint(8, 80)])
    return {
        "max_length": max_length,
        "truncation": random.choice(["longest_first", "only_first", *["only_second"] * is_pair]),
        "padding": random.choice(["longest", *["max_length"] * bool(max_length)]),
        "pad_to_multiple_of": random.choice([None, None, 8]),
        "padding_side": random.choice(["left", "right"]),
        "stride": max_length and random.choice([None, None, 0, 1, max_length // 4]),
        "offsets": random.random() < 0.7,
        "add_special_tokens": random.random() < 0.8,
        "split_special_tokens": random.random() < 0.2,
        "truncation_side": random.choice(["left", "right"]),
    }


@contextmanager
def configured(oracle, pad_id, options):
    oracle.encode_special_tokens = options["split_special_tokens"]
    length = options["max_length"]
    try:
        if length is not None:
            way = {"strategy": options["truncation"], "direction": options["truncation_side"]}
            oracle.enable_truncation(length, stride=options["stride"] or 0, **way)
        oracle.enable_padding(
            direction=options["padding_side"],
            pad_id=pad_id,
            length=length if options["padding"] == "max_length" else None,
            pad_to_multiple_of=options["pad_to_multiple_of"],
        )
        yield
    finally:
        oracle.no_truncation()
        oracle.no_padding()


def expected_inputs(oracle, pad_id, texts, pairs, options):
    """None if the reference refuses."""
    items = texts if pairs is None else list(zip(texts, pairs, strict=True))
    try:
        with configured(oracle, pad_id, options):
            encoded = oracle.encode_batch(items, add_special_tokens=options["add_special_tokens"])
    except BaseException:  # it panics, too
        return None
    has_windows = options["stride"] is not None
    rows = [
        (item, row)
        for item, first in enumerate(encoded)
        for row in [first, *(first.overflowing if has_windows else [])]
    ]
    wanted = {name: [getattr(row, field) for _, row in rows] for name, field in FIELDS.items()}
    if options["offsets"]:
        wanted["offset_mapping"] = [list(map(list, row.offsets)) for _, row in rows]
    if has_windows:
        wanted["overflow_to_sample_mapping"] = [item for item, _ in rows]
    return wanted


def as_lists(batch):
    return {name: values.tolist() for name, values in batch.items()}


def check_random_calls(tokenizer, oracle, texts, random, count):
    """Returns how many of the calls were not refused."""
    answered = 0
    for _ in range(count):
        size, is_pair = random.randint(1, 4), random.random() < 0.5
        options, firsts = random_options(random, is_pair), random.choices(texts, k=size)
        pairs = random.choices(texts, k=size) if is_pair else None
        if is_pair and options["max_length"]:  # the reference makes every pair of their windows
            firsts = [text[:100] for text in firsts]
        wanted = expected_inputs(oracle, tokenizer.pad_id, firsts, pairs, options)
        try:
            ours = as_lists(tokenizer.encode_padded(firsts, pairs, **options))
        except (raytok.InputError, raytok.SettingsError, raytok.EngineError) as error:
            # Where no window has room, the reference gives one that is longer than `max_length`.
            if wanted is not None and not any(map(str(error).count, ("stride", "max_length is"))):
                pytest.fail(f"{error}: {firsts!a}, {pairs!a}, {options}")
        else:
            assert ours == wanted, f"{firsts!a}, {pairs!a}, {options}"
            answered += 1
    return answered
