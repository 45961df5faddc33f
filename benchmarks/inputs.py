"""Padding, pairs, windows and offsets on one core, against transformers and `tokenizers`."""

import os

os.environ.update(RAYON_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false", RAYTOK_THREADS="1")

import numpy as np
from transformers import AutoTokenizer

import raytok
from benchmarks import harness
from raytok.integrations.transformers import adapt

ROUNDS = 60
LENGTH, STRIDE = 512, 128


def compare(actions, inputs, baseline, targets):
    """The last input is checked, and not timed."""
    times = harness.median_seconds(actions, inputs[:-1])
    wanted = actions[baseline](inputs[-1])
    for name in targets:
        ours = actions[name](inputs[-1])
        if not all(np.array_equal(ours[key], wanted[key]) for key in wanted):
            raise SystemExit(f"{name} differs from {baseline}")
    ratios = {n: harness.target(times[baseline] / times[n], at_least=targets[n]) for n in targets}
    return {"ms": {name: 1e3 * seconds for name, seconds in times.items()}, **ratios}


def measure(folder, fresh):
    native = raytok.Tokenizer.load(folder, "cpu")
    theirs, adapter = (AutoTokenizer.from_pretrained(folder) for _ in range(2))
    theirs.pad_token = adapter.pad_token = native.id_to_token(native.pad_id)
    adapt(adapter)

    def calls(inputs, targets, ours=None, **options):
        options |= {"padding": True, "truncation": True, "max_length": LENGTH}
        actions = {
            "transformers": lambda texts: theirs(*texts, return_tensors="np", **options),
            "adapter": lambda texts: adapter(*texts, return_tensors="np", **options),
            "native": lambda texts: native.encode_padded(*texts, max_length=LENGTH, **ours or {}),
        }
        return compare(actions, inputs, "transformers", targets)

    def batches(count, *sizes):
        return [[[fresh.take(n) for _ in range(count)] for n in sizes] for _ in range(ROUNDS)]

    reference = AutoTokenizer.from_pretrained(folder).backend_tokenizer

    def with_tokenizers(text):
        row = reference.encode(text)
        return {0: row.ids, 1: row.offsets}

    offsets = {"tokenizers": with_tokenizers, "native": native.encode_with_offsets}
    windows = {"return_overflowing_tokens": True, "return_offsets_mapping": True}
    return {
        "64 texts of 900 characters": calls(batches(64, 900), {"adapter": 15, "native": 20}),
        "64 pairs of 60 and 900": calls(batches(64, 60, 900), {"adapter": 15, "native": 20}),
        "windows of 8 texts of 8 KB": calls(
            batches(8, 8000),
            {"adapter": 10, "native": 15},
            {"stride": STRIDE, "offsets": True},
            stride=STRIDE,
            **windows,
        ),
        "encode_with_offsets of 4 KB": compare(
            offsets, [fresh.take(4000) for _ in range(5 * ROUNDS)], "tokenizers", {"native": 8}
        ),
    }


def main():
    arguments = harness.parser(__doc__, tokenizers="+").parse_args()
    fresh = harness.FreshText(arguments.corpus)
    harness.report(
        {each.name: measure(each, fresh) for each in arguments.tokenizer}, arguments.json
    )


if __name__ == "__main__":
    main()
