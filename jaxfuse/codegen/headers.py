"""The device headers that a piece of CUDA text needs."""

import re
from functools import cache
from pathlib import Path

from jaxfuse.ir.device_code import Headers

_DIRECTORY = Path(__file__).with_name("include")
_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*"(\w+\.cuh)"', re.MULTILINE)


def included(source: str) -> Headers:
    """Each of jaxfuse's headers that `source` includes, directly or not.

    Other names are left for the compiler to find or to report.
    """
    return _closure(frozenset(_INCLUDE.findall(source)))


@cache
def _closure(names: frozenset[str]) -> Headers:
    found: dict[str, str] = {}
    pending = list(names)
    while pending:
        name = pending.pop()
        if name not in found and (text := _read(name)) is not None:
            found[name] = text
            pending += _INCLUDE.findall(text)
    return tuple(sorted(found.items()))


@cache
def _read(name: str) -> str | None:
    path = _DIRECTORY / name
    return path.read_text(encoding="utf-8") if path.is_file() else None
