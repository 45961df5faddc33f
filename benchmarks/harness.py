"""What the benchmarks share: arguments, text, timing, and how a result is reported."""

import argparse
import json
import os
import platform
import statistics
import time
from pathlib import Path

import pyarrow.parquet as pq

CORPORA = ("prose", "code", "multilingual")


def parser(description, tokenizers=None):
    """`tokenizers="+"` takes several."""
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument(
        "--tokenizer",
        type=Path,
        nargs=tokenizers,
        required=True,
        help="a folder with tokenizer.json",
    )
    arguments.add_argument(
        "--corpus",
        type=Path,
        required=True,
        help="a folder with prose, code and multilingual.parquet",
    )
    arguments.add_argument("--json", type=Path, help="also write the results here")
    return arguments


def documents(corpus, name):
    return pq.read_table(corpus / f"{name}.parquet")["text"].to_pylist()


def size_of(texts):
    return sum(len(text.encode()) for text in texts)


class FreshText:
    """Cuts prompts from a corpus, each from text that no earlier one had, while it lasts."""

    def __init__(self, corpus):
        self._text, self._at = "\n".join(documents(corpus, "prose")).encode(), 0

        self._laps = 0

    def take(self, nbytes):
        if self._at + nbytes > len(self._text):
            self._laps += 1
            self._at = self._laps * 1009  # so that no prompt begins as one did before
        self._at += nbytes
        return self._text[self._at - nbytes : self._at].decode(errors="ignore")


def seconds(action, *arguments):
    started = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - started


def median_seconds(actions, inputs):
    """Every action gets every input, in turn and in alternating order, so drift favours none."""
    times = {name: [] for name in actions}
    for turn, value in enumerate(inputs):
        for name in list(actions)[:: -1 if turn % 2 else 1]:
            times[name].append(seconds(actions[name], value))
    return {name: statistics.median(each) for name, each in times.items()}


def target(measured, at_least=None, at_most=None):
    met = measured >= at_least if at_most is None else measured <= at_most
    bound = f">= {at_least}" if at_most is None else f"<= {at_most}"
    return {"measured": measured, "target": bound, "met": bool(met)}


def report(results, path, quiet=False):
    cpu = next((line.split(":")[1].strip() for line in _cpu_info() if "model name" in line), "")
    machine = {
        "cpu": cpu or platform.machine(),
        "cores": os.cpu_count(),
        "python": platform.python_version(),
    }
    text = json.dumps(_rounded({"machine": machine, **results}), indent=1)
    if not quiet:
        print(text)
    if path:
        path.write_text(text + "\n")


def _cpu_info():
    path = Path("/proc/cpuinfo")
    return path.read_text().splitlines() if path.exists() else []


def _rounded(value):
    if isinstance(value, dict):
        return {name: _rounded(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_rounded, value))
    return float(f"{value:.3g}") if isinstance(value, float) else value
