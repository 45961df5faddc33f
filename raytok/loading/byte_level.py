"""What the `ByteLevel` pre-tokenizer has built in."""

BYTE_LEVEL_REGEX = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _byte_characters() -> str:
    """A printable byte is spelled as itself, and the others as U+0100, U+0101, ..."""
    printable = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    stand_ins = iter(range(0x100, 0x200))
    return "".join(chr(byte if byte in printable else next(stand_ins)) for byte in range(256))


BYTE_CHARACTERS = _byte_characters()

# A character that spells no byte becomes one that Latin-1 refuses.
_TO_BYTES = dict.fromkeys(range(256), 0x100) | {ord(c): b for b, c in enumerate(BYTE_CHARACTERS)}


def bytes_of(token: str) -> bytes | None:
    """None unless each of its characters spells one."""
    try:
        return token.translate(_TO_BYTES).encode("latin-1")
    except UnicodeEncodeError:
        return None
