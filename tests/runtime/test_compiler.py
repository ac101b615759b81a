"""NVRTC, and the caches in memory and on disk."""

import dataclasses
import errno
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import jaxfuse
from common import needs_nvrtc, run_python
from jaxfuse import runtime
from jaxfuse.__main__ import main
from jaxfuse.codegen.headers import included
from jaxfuse.errors import JaxfuseError
from jaxfuse.runtime import compiler, disk_cache, nvrtc
from runtime.kernels import axpy_code

KEY, OTHER_KEY = "a" * 64, "b" * 64


@pytest.fixture(autouse=True)
def empty_caches(monkeypatch, tmp_path):
    monkeypatch.setenv("JAXFUSE_CACHE_DIR", str(tmp_path / "cache"))
    forget(monkeypatch)


def forget(monkeypatch):
    monkeypatch.setattr(compiler, "_memory", compiler.MemoryCache(1 << 20))


@pytest.fixture
def compiled(monkeypatch):
    """The kernels that reach NVRTC."""
    codes, real = [], nvrtc.compile_kernel
    monkeypatch.setattr(nvrtc, "compile_kernel", lambda *job: codes.append(job[0]) or real(*job))
    return codes


@needs_nvrtc
def test_each_distinct_kernel_compiles_once(compiled, monkeypatch):
    codes = [axpy_code(2), axpy_code(3), dataclasses.replace(axpy_code(2), grid=(9, 1, 1))]
    binaries = runtime.compile_all(codes, 90)
    assert binaries[0] == binaries[2] != binaries[1]
    assert binaries[0].cubin.startswith(b"\x7fELF")
    assert runtime.compile_all(codes, 90)[0] is binaries[0]
    forget(monkeypatch)
    assert runtime.compile_all(codes, 90) == binaries
    assert len(compiled) == 2


@needs_nvrtc
def test_products_do_not_contract_and_subnormals_stay():
    (binary,) = runtime.compile_all([axpy_code(3)], 80)
    assert b"mul.rn.f32" in binary.ptx
    assert b"fma" not in binary.ptx
    assert b"ftz" not in binary.ptx


@needs_nvrtc
@pytest.mark.parametrize(("arch", "waits"), [(80, False), (90, True), (100, True), (120, True)])
def test_a_generated_kernel_first_waits_for_its_predecessors(arch, waits):
    (kernel,) = jaxfuse.explain(lambda x: x * x + 1, np.ones(1000, np.float32)).kernels
    code = dataclasses.replace(
        axpy_code(), name=kernel.name, source=kernel.source, headers=included(kernel.source)
    )
    generated, written = runtime.compile_all([code, axpy_code()], arch)
    assert (generated.waits_for_predecessors, written.waits_for_predecessors) == (waits, False)


@needs_nvrtc
@pytest.mark.parametrize("arch", [90, 100])
@pytest.mark.parametrize("first", ["out[1] = x[1];", "while (clock() % 7);"], ids=["load", "loop"])
def test_a_wait_that_comes_too_late_does_not_count(arch, first):
    wait = 'asm volatile("griddepcontrol.wait;" ::: "memory");'
    codes = [
        dataclasses.replace(axpy_code(), source=axpy_code().source.replace("{", "{" + start))
        for start in (first + wait, wait + first)
    ]
    assert [x.waits_for_predecessors for x in runtime.compile_all(codes, arch)] == [False, True]


@needs_nvrtc
def test_key_covers_all_that_decides_the_code(monkeypatch):
    code, library = axpy_code(), nvrtc.library()
    jobs = [
        (code, 90, library),
        (code, 80, library),
        (axpy_code(3), 90, library),
        (dataclasses.replace(code, headers=(("a.cuh", "1"),)), 90, library),
        (dataclasses.replace(code, headers=(("a.cuh", "2"),)), 90, library),
        (code, 90, dataclasses.replace(library, version=(99, 0))),
        (code, 90, dataclasses.replace(library, size=1)),
    ]
    keys = {compiler._job(*job).key for job in jobs}
    monkeypatch.setattr(nvrtc, "_OPTIONS", ())
    assert len(keys | {compiler._job(*jobs[0]).key}) == len(jobs) + 1


@needs_nvrtc
def test_a_failing_kernel_is_named_and_dumped(monkeypatch, tmp_path):
    monkeypatch.setenv("JAXFUSE_DUMP_DIR", str(tmp_path / "dump"))
    code = dataclasses.replace(axpy_code(), source='#include "a.cuh"', headers=(("a.cuh", "oh;"),))
    with pytest.raises(JaxfuseError, match=r"(?s)Kernel axpy does not compile.*a\.cuh\(1\): error"):
        runtime.compile_all([code], 90)
    dumped = {path.name: path.read_text() for path in tmp_path.glob("dump/axpy-*/*")}
    assert dumped == {"kernel.cu": code.source, "a.cuh": "oh;"}


@needs_nvrtc
@pytest.mark.jax_facing
def test_import_and_a_disk_hit_need_neither_cupy_nor_a_backend():
    (binary,) = runtime.compile_all([axpy_code()], 90)
    script = (
        "import sys, jaxfuse; from runtime.kernels import *; runtime.missing()\n"
        "print(runtime.compile_all([axpy_code()], 90)[0].digest, 'cupy' in sys.modules)"
    )
    # Starting a backend would fail for this platform.
    assert run_python(script, JAX_PLATFORMS="none") == f"{binary.digest} False"


@needs_nvrtc
@pytest.mark.parametrize("damage", [lambda _: b"", lambda b: b[:-9], lambda b: b[:-1] + b"?"])
def test_damaged_entries_are_rebuilt(damage, compiled, monkeypatch):
    good = runtime.compile_all([axpy_code()], 90)
    (entry,) = disk_cache.entries()
    entry.path.write_bytes(damage(entry.path.read_bytes()))
    for _ in range(2):
        forget(monkeypatch)
        assert runtime.compile_all([axpy_code()], 90) == good
    assert len(compiled) == 2


def test_memory_cache_drops_the_least_recently_used():
    cache, binary = compiler.MemoryCache(25), runtime.Binary("k", 90, b"12345", b"67890")
    for key in "ab":
        cache.put(key, binary)
    cache.get("a")
    cache.put("c", binary)
    assert [cache.get(key) for key in "abc"] == [binary, None, binary]


def test_an_entry_under_another_key_is_refused():
    disk_cache.write(KEY, b"code")
    (disk_cache.folder() / f"{KEY}.kernel").rename(disk_cache.folder() / f"{OTHER_KEY}.kernel")
    assert disk_cache.read(OTHER_KEY) is None


def test_the_folder_is_private_or_unused(caplog):
    disk_cache.write(KEY, b"code")
    assert disk_cache.folder().stat().st_mode & 0o777 == 0o700
    disk_cache.folder().chmod(0o777)
    assert [disk_cache.read(KEY), disk_cache.read(KEY)] == [None, None]
    assert caplog.text.count("can be written by other users") == 1


@pytest.mark.parametrize(("step", "code"), [("open", errno.EROFS), ("replace", errno.ENOSPC)])
def test_a_read_only_or_full_folder_only_warns(step, code, monkeypatch, caplog):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    disk_cache.write(KEY, b"old")
    with monkeypatch.context() as patch:
        patch.setattr(os, step, fail)
        disk_cache.write(OTHER_KEY, b"new")
    assert os.listdir(disk_cache.folder()) == [f"{KEY}.kernel"]
    assert os.strerror(code) in caplog.text


def test_concurrent_writers_and_trimmers_never_yield_a_wrong_entry():
    contents = [bytes([i]) * 50_000 for i in range(8)]

    def churn(content):
        for _ in range(20):
            disk_cache.write(KEY, content)
            assert disk_cache.read(KEY) in (None, *contents)
            disk_cache.trim(200_000)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(churn, contents))


def test_trimming_keeps_what_was_used_last():
    for age, key in enumerate((KEY, OTHER_KEY)):
        disk_cache.write(key, bytes(1000))
        os.utime(disk_cache.folder() / f"{key}.kernel", (age, age))
    disk_cache.read(KEY)
    disk_cache.trim(1500)
    assert os.listdir(disk_cache.folder()) == [f"{KEY}.kernel"]


def test_clearing_deletes_only_own_files(capsys):
    disk_cache.write(KEY, b"code")
    (disk_cache.folder() / f"{OTHER_KEY}.kernel.x1y2.tmp").touch()  # left by a killed writer
    (disk_cache.folder() / "notes.kernel").touch()
    assert main(["cache"]) == main(["cache", "--clear"]) == 0
    assert capsys.readouterr().out.count("2 kernel(s)") == 2
    assert os.listdir(disk_cache.folder()) == ["notes.kernel"]
