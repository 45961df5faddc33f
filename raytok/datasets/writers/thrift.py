"""Thrift's compact protocol, as far as Parquet's page headers and footer use it."""

from collections.abc import Iterator
from typing import Any

I32, I64, LIST, STRUCT = 5, 6, 9, 12
_TRUE, _FALSE, _BYTE, _BINARY = 1, 2, 3, 8

Struct = dict[int, tuple[int, Any]]
"""Each field's type and value, by its number. A list is its items' type and the items."""


def decode(content: Iterator[int], kind: int = STRUCT) -> Any:
    if kind == STRUCT:
        fields, number = Struct(), 0
        while head := next(content):
            number = number + (head >> 4) if head >> 4 else decode(content, I32)
            fields[number] = head & 15, decode(content, head & 15)
        return fields
    if kind == LIST:
        count, inner = divmod(next(content), 16)
        return inner, [
            decode(content, inner) for _ in range(_size(content) if count == 15 else count)
        ]
    if kind == _BINARY:
        return bytes(next(content) for _ in range(_size(content)))
    if kind in (_TRUE, _FALSE, _BYTE):  # a flag is in its type
        return bytes([next(content)] if kind == _BYTE else [])
    return (zigzag := _size(content)) >> 1 ^ -(zigzag & 1)


def encode(value: Any, kind: int = STRUCT) -> bytes:
    if kind == STRUCT:
        content, last = b"", 0
        for number, (inner, field) in sorted(value.items()):
            step, last = number - last, number
            content += (
                bytes([step << 4 | inner]) if step < 16 else bytes([inner]) + encode(number, I32)
            )
            content += encode(field, inner)
        return content + b"\0"
    if kind == LIST:
        inner, items = value
        head = bytes([min(len(items), 15) << 4 | inner]) + _varint(len(items)) * (len(items) >= 15)
        return head + b"".join(encode(item, inner) for item in items)
    if isinstance(value, bytes):
        return _varint(len(value)) * (kind == _BINARY) + value
    return _varint(value << 1 ^ value >> 63)


def _size(content: Iterator[int]) -> int:
    return byte if (byte := next(content)) < 128 else byte & 127 | _size(content) << 7


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)
