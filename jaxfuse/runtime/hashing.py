"""Digests for the keys of caches and for names in generated code."""

import hashlib
import operator
from collections.abc import Iterator
from typing import Any


def digest(*parts: Any) -> str:
    """The SHA-256, in hex, of strings, bytes and integers in any nesting of tuples and lists.

    Any other value is a `TypeError`: how it prints need not tell it from others.
    """
    return hashlib.sha256(b"".join(_encoded(parts))).hexdigest()


def _encoded(value: Any) -> Iterator[bytes]:
    """Each value starts with its kind and its length, so no two give the same bytes."""
    if isinstance(value, tuple | list):
        yield b"(%d:" % len(value)
        for item in value:
            yield from _encoded(item)
    elif isinstance(value, str):
        yield b"s"
        yield from _encoded(value.encode(errors="surrogatepass"))
    elif isinstance(value, bytes):
        yield b"b%d:" % len(value)
        yield value
    else:
        yield b"i%d:" % operator.index(value)
