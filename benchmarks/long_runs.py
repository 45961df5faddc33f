"""Text with nothing to split at: is it exact, and does its time grow about linearly?"""

import argparse
import base64
import contextlib
import random
from pathlib import Path

import raytok
from benchmarks import harness

RUNS = {
    "one letter": lambda size: "a" * size,
    "spaces": lambda size: " " * size,
    "newlines": lambda size: "\n" * size,
    "digits": lambda size: "".join(random.Random(0).choices("0123456789", k=size)),
    "base64": lambda size: base64.b64encode(random.Random(0).randbytes(size * 3 // 4)).decode(),
    "Chinese": lambda size: "".join(
        random.Random(0).choices("潮水每天涨落两次渔船跟着月亮出海", k=size // 3)
    ),
}


def attempt(encode, text):
    """The ids, or None if there are none, and the seconds."""
    result = []

    def run():
        with contextlib.suppress(raytok.EngineError):
            result.append(encode(text))

    elapsed = harness.seconds(run)
    return next(iter(result), None), elapsed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", type=Path, required=True)
    parser.add_argument("--engine", default="auto")
    parser.add_argument("--json", type=Path)
    arguments = parser.parse_args()
    tokenizer, results = raytok.Tokenizer.load(arguments.tokenizer, arguments.engine), {}
    whole = tokenizer._core.reference  # called directly, it makes no cuts

    for name, make in RUNS.items():
        row = results[name] = {}
        for megabytes in (1, 10):
            text = make(megabytes * 10**6)
            ids, row[f"{megabytes} MB, s"] = attempt(
                lambda t: tokenizer.encode_batch([t], add_special_tokens=False), text
            )
            wanted, _ = attempt(lambda t: whole.encode([t]), text)
            if wanted is not None and (ids is None or ids.to_pylist() != wanted):
                raise SystemExit(f"wrong ids for {megabytes} MB of {name}")
            row[f"{megabytes} MB"] = "exact" if wanted else "the reference fails"
        row["growth"] = row["10 MB, s"] / row["1 MB, s"]
    harness.report({"engine": tokenizer.engine, **results}, arguments.json)


if __name__ == "__main__":
    main()
