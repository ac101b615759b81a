"""Reads the headers that a user's CUDA includes, so that the cache's key covers them too."""

import re
from pathlib import Path

from jaxfuse.ir.device_code import Headers
from jaxfuse.runtime.hashing import digest

_INCLUDE = re.compile(r'^([ \t]*#[ \t]*include[ \t]*)(?:"([^"\n]+)"|<(/[^>\n]+)>)', re.MULTILINE)


def read_source(path: Path) -> str:
    """A byte that is not UTF-8 can only be in a comment, or else NVRTC will report it."""
    return path.read_text(encoding="utf-8-sig", errors="replace")


def line_directive(file_name: str) -> str:
    """Makes NVRTC's log count the lines after it as those of the user's file."""
    return f'#line 1 "{_harmless(file_name)}"'


def with_headers(text: str, folder: Path) -> tuple[str, Headers]:
    """The text, and every file that it includes from `folder`, directly or not.

    Each file gets one name however it is spelled, so that `#pragma once` holds, and the includes
    are rewritten to it. Other names are left for NVRTC to find in the toolkit, or to report.
    """
    names: dict[Path, str] = {}
    pending: list[tuple[Path, str]] = []

    def renamed(source: str, beside: Path) -> str:
        def rename(include: re.Match[str]) -> str:
            path = (beside / (include[2] or include[3])).resolve()
            if not path.is_file():
                return include[0]
            if path not in names:
                pending.append((path, content := read_source(path)))
                names[path] = f"{digest(str(path), content)[:12]}_{_harmless(path.name)}"
            return f'{include[1]}"{names[path]}"'

        return _INCLUDE.sub(rename, source)

    text, headers = renamed(text, folder), []
    while pending:
        path, content = pending.pop()
        headers.append(
            (names[path], f"{line_directive(path.name)}\n{renamed(content, path.parent)}")
        )
    return text, tuple(headers)


def _harmless(file_name: str) -> str:
    return re.sub(r"[^\w.+-]", "_", file_name, flags=re.ASCII)
