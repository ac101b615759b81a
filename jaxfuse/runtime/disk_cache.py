"""Compiled kernels on disk. Whatever goes wrong here costs a compilation, and nothing more.

An entry appears by an atomic rename and carries a checksum over its key and content, so
processes need no lock, and a reader never trusts a file that was cut short, altered or renamed.
"""

import contextlib
import hashlib
import logging
import os
import re
import stat
import tempfile
from dataclasses import dataclass
from pathlib import Path

from jaxfuse import settings

MAX_BYTES = 256 << 20

_logger = logging.getLogger(__name__)
_CHECKSUM_BYTES = hashlib.sha256().digest_size
# Entries, and the temporary files that a killed writer leaves behind.
_OWN_FILE = re.compile(r"[0-9a-f]{64}\.kernel(\.\w+\.tmp)?")
_reported: set[Path] = set()


@dataclass(frozen=True)
class Entry:
    """A file that jaxfuse wrote."""

    path: Path
    size: int
    last_used: float


def folder() -> Path:
    """This user's part of the cache. Entries are code that will run, so users share none."""
    user = os.getuid() if hasattr(os, "getuid") else "user"
    return settings.cache_dir() / f"kernels-{user}"


def problem() -> str | None:
    """Why the folder cannot be used, after trying to create it; None if it can."""
    path = folder()
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = path.lstat()
    except OSError as error:
        return f"{path} cannot be created ({error.strerror})"
    if not stat.S_ISDIR(status.st_mode):
        return f"{path} is a link, not a folder"
    if hasattr(os, "getuid") and (status.st_uid != os.getuid() or status.st_mode & 0o022):
        return f"{path} can be written by other users"
    return None


def read(key: str) -> bytes | None:
    """The content stored under `key`, if it is there and intact."""
    if not _usable():
        return None
    path = folder() / f"{key}.kernel"
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    checksum, content = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    if checksum != _checksum(key, content):
        _logger.info("Rebuilding the damaged cache entry %s", path)
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return content


def write(key: str, content: bytes) -> None:
    """Stores `content` under `key`, if the folder allows it."""
    if not _usable():
        return
    path = folder() / f"{key}.kernel"
    try:
        descriptor, temporary = tempfile.mkstemp(".tmp", f"{path.name}.", path.parent)
        try:
            with open(descriptor, "wb") as file:
                file.write(_checksum(key, content) + content)
            os.replace(temporary, path)
        finally:
            Path(temporary).unlink(missing_ok=True)
    except OSError as error:
        _report_once(f"{path.parent} cannot be written ({error.strerror})")


def entries() -> list[Entry]:
    """The files in the folder that jaxfuse wrote, least recently used first."""
    found = []
    with contextlib.suppress(OSError), os.scandir(folder()) as files:
        for file in files:
            if _OWN_FILE.fullmatch(file.name) and file.is_file(follow_symlinks=False):
                with contextlib.suppress(FileNotFoundError):  # another process is trimming
                    status = file.stat()
                    found.append(Entry(Path(file.path), status.st_size, status.st_mtime))
    return sorted(found, key=lambda entry: entry.last_used)


def trim(max_bytes: int) -> None:
    """Deletes the least recently used entries until the rest take less than `max_bytes`."""
    stored = entries()
    total = sum(entry.size for entry in stored)
    for entry in stored:
        if total < max_bytes:
            break
        with contextlib.suppress(OSError):
            entry.path.unlink()
        total -= entry.size


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def _usable() -> bool:
    if reason := problem():
        _report_once(reason)
    return reason is None


def _report_once(reason: str) -> None:
    if folder() not in _reported:
        _reported.add(folder())
        _logger.warning("Kernels are not cached on disk: %s. Set JAXFUSE_CACHE_DIR.", reason)
