"""Compiles kernels, each only once: from memory, else from disk, else with NVRTC."""

import logging
import os
import threading
import time
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from jaxfuse import settings
from jaxfuse.errors import JaxfuseError
from jaxfuse.ir.device_code import DeviceCode
from jaxfuse.runtime import disk_cache, nvrtc, requirements
from jaxfuse.runtime.binary import Binary
from jaxfuse.runtime.hashing import digest

_logger = logging.getLogger(__name__)
_ENTRY_FORMAT = 1  # the cubin's length, the cubin, the PTX
_LENGTH_BYTES = 8


class MemoryCache:
    """The most recently used binaries, up to a total size."""

    def __init__(self, max_bytes: int) -> None:
        self._room = max_bytes
        self._binaries: OrderedDict[str, Binary] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: str) -> Binary | None:
        with self._lock:
            if key in self._binaries:
                self._binaries.move_to_end(key)
            return self._binaries.get(key)

    def put(self, key: str, binary: Binary) -> None:
        with self._lock:
            if key in self._binaries:
                return
            self._binaries[key] = binary
            self._room -= len(binary.cubin) + len(binary.ptx)
            while self._room < 0:
                _, oldest = self._binaries.popitem(last=False)
                self._room += len(oldest.cubin) + len(oldest.ptx)


_memory = MemoryCache(64 << 20)


@dataclass(frozen=True)
class _Job:
    code: DeviceCode
    arch: int
    options: tuple[str, ...]
    key: str


def compile_all(codes: Sequence[DeviceCode], arch: int) -> list[Binary]:
    """One binary for each of `codes`. Distinct kernels compile in parallel."""
    if not codes:
        return []
    library = nvrtc.library()
    if library is None:
        raise JaxfuseError(f"Kernel {codes[0].name} cannot be compiled. {requirements.compiler()}")
    jobs = [_job(code, arch, library) for code in codes]
    distinct = {job.key: job for job in jobs}
    if folder := settings.dump_dir():
        for job in distinct.values():
            _dump(job, folder)
    binaries = {key: binary for key, job in distinct.items() if (binary := _cached(job))}
    if cold := [job for key, job in distinct.items() if key not in binaries]:
        nvrtc.binding()  # one thread imports CuPy
        with ThreadPoolExecutor(_cores(), "jaxfuse-nvrtc") as pool:
            binaries.update(zip((job.key for job in cold), pool.map(_compile, cold)))
        disk_cache.trim(disk_cache.MAX_BYTES)
    return [binaries[job.key] for job in jobs]


def _job(code: DeviceCode, arch: int, library: nvrtc.Library) -> _Job:
    """The key covers all that decides the machine code, which the launch does not."""
    options = nvrtc.options(code, arch, library)
    compiler = (_ENTRY_FORMAT, library.version, library.size, options)
    return _Job(code, arch, options, digest(compiler, code.name, code.source, code.headers))


def _cached(job: _Job) -> Binary | None:
    binary = _memory.get(job.key)
    if binary is None and (entry := disk_cache.read(job.key)):
        end = _LENGTH_BYTES + int.from_bytes(entry[:_LENGTH_BYTES])
        binary = Binary(job.code.name, job.arch, entry[_LENGTH_BYTES:end], entry[end:])
        _memory.put(job.key, binary)
    return binary


def _compile(job: _Job) -> Binary:
    start = time.perf_counter()
    binary = nvrtc.compile_kernel(job.code, job.arch, job.options)
    seconds = time.perf_counter() - start
    _logger.debug("Compiled %s for sm_%d in %.3f s", binary.name, binary.arch, seconds)
    _memory.put(job.key, binary)
    disk_cache.write(job.key, len(binary.cubin).to_bytes(_LENGTH_BYTES) + binary.cubin + binary.ptx)
    return binary


def _dump(job: _Job, folder: Path) -> None:
    """Writes the source and its headers to a folder of their own, ready for nvcc."""
    folder /= f"{job.code.name[:100]}-{job.key[:8]}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in (("kernel.cu", job.code.source), *job.code.headers):
            (folder / name).write_text(text, encoding="utf-8")
    except OSError as error:
        raise JaxfuseError(
            f"Kernel {job.code.name} cannot be written to JAXFUSE_DUMP_DIR: {error}"
        ) from error


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
