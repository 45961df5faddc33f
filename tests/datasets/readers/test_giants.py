"""A giant row that the scanner leaves to Python is held only a few times over."""

import json
import tracemalloc
from unittest.mock import Mock

from raytok.datasets.options import JobOptions
from raytok.datasets.readers.json_rows import parse_rows


def test_mending_a_lone_surrogate_makes_no_second_string():
    text = ("The tide is out. " * 100 + "🌊") * 1000
    line = json.dumps({"text": f"{text}\ud800{text}"}).encode()
    tracemalloc.start()
    [(_, _, value, _)] = parse_rows([(1, line)], JobOptions(), Mock())
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert value == f"{text}\ufffd{text}"
    assert peak < 8 * len(line)  # the string itself takes four times
