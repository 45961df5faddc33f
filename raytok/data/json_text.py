"""Parses JSON quickly, and with every digit of its integers."""

import json
from typing import Any

import orjson

_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"000000000")
_LONG_NUMBER = b"0" * 19


def may_lose_digits(text: bytes | bytearray) -> bool:
    """orjson makes a float of an integer that 64 bits cannot hold."""
    return _LONG_NUMBER in text.translate(_DIGITS_AS_ZEROS)


def parse_json(text: bytes | bytearray) -> Any:
    value = orjson.loads(text)
    return json.loads(text) if may_lose_digits(text) else value
