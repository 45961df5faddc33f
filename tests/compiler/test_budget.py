"""Whatever a file holds, loading it is bounded. Memory is measured in a process of its own."""

import json

import pytest

from raytok.compiler.automaton import compile_regex
from raytok.compiler.regex import literal
from tests.assets import expected, folder, in_own_process
from tests.small_tokenizers import edited, small

pytestmark = pytest.mark.slow

MAX_BYTES = 1.5e9


def split_on(pattern):
    step = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    return lambda layout: layout.update(pre_tokenizer=step)


def many_steps(layout):
    layout["normalizer"] = {"type": "Sequence", "normalizers": [{"type": "NFKC"}] * 2000}


def far_id(layout):
    layout["model"]["vocab"]["far"] = 5_000_000


@pytest.mark.timeout(120)
@pytest.mark.parametrize(
    "change",
    [
        pytest.param(split_on("(?:(?:(?:a{1,64}){1,64}){1,64}){1,64}"), id="nested counts"),
        pytest.param(split_on("(?i:" + "(?:a|b)" * 24 + ")"), id="ignoring case"),
        pytest.param(split_on("(?:" * 400 + "a" + ")" * 400), id="nested groups"),
        pytest.param(split_on("[ab]*a[ab]{60}"), id="exponential states"),
        pytest.param(split_on("|".join(map(chr, range(0x4E00, 0x5E00)))), id="many characters"),
        many_steps,
        far_id,
    ],
)
def test_a_file_that_the_reference_loads_at_once_loads_and_encodes(tmp_path, change):
    path = edited(small("plain"), tmp_path, change)
    output, peak_bytes = in_own_process(
        "settings = raytok.Settings(cuda_emulator=True)",
        f"print(raytok.Tokenizer.load({str(path)!r}, settings=settings).encode('a tide').tolist())",
    )
    assert [json.loads(output)] == expected(path, ["a tide"]) and peak_bytes < MAX_BYTES


@pytest.mark.parametrize(("name", "unit"), [("smollm2", "²"), ("bert", "a tide. "), ("t5", "a b ")])
def test_a_giant_prompt_needs_little_more_memory_than_its_ids(name, unit):
    count = 31_000_000 // len(unit.encode())
    output, peak_bytes = in_own_process(
        f"tokenizer = raytok.Tokenizer.load({str(folder(name))!r}, 'cpu')",
        f"print(len(tokenizer.encode({unit!r} * {count}, add_special_tokens=False)))",
    )
    assert int(output) == count * len(expected(folder(name), [unit], False)[0])
    assert peak_bytes < MAX_BYTES / 2


def test_compiled_regexes_are_not_kept_without_bound():
    limit = compile_regex.cache_info().maxsize
    for length in range(1, limit + 3):
        compile_regex(literal("a" * length))
    assert compile_regex.cache_info().currsize == limit <= 32
