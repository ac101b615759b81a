"""The disk cache under real processes, one of which dies in the middle of a write."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

from jaxfuse.runtime import disk_cache

KEYS = [f"{n:064x}" for n in range(4)]

# Empty packages in place of the real ones, whose imports of JAX would take most of the time.
PRELUDE = f"""
import os, sys, types
for name in ("jaxfuse", "jaxfuse.runtime"):
    sys.modules[name] = package = types.ModuleType(name)
    package.__path__ = [os.path.join({str(Path(__file__).parents[2])!r}, *name.split("."))]
from jaxfuse.runtime import disk_cache
KEYS = {KEYS!r}
"""

CONTENDER = """
mine, hits = bytes([int(sys.argv[1])]), 0
print("ready", flush=True)
sys.stdin.read()
for turn in range(60):
    key = KEYS[turn % 4]
    disk_cache.write(key, key.encode() + mine * 50_000)
    if (content := disk_cache.read(key)) is not None:
        assert content == key.encode() + content[-1:] * 50_000
        hits += 1
    disk_cache.trim(160_000)
print(hits)
"""

# The kernel kills a process whose file outgrows the limit, and keeps the bytes up to there.
VICTIM = """
import resource, signal
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
disk_cache.write(KEYS[0], bytes(100_000))
"""


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXFUSE_CACHE_DIR", str(tmp_path))


def start(script, *arguments):
    command = [sys.executable, "-B", "-c", PRELUDE + script, *map(str, arguments)]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen(command, text=True, **pipes)


def test_eight_processes_write_read_and_trim_the_same_entries():
    processes = [start(CONTENDER, number) for number in range(8)]
    assert [process.stdout.readline() for process in processes] == ["ready\n"] * 8
    for process in processes:
        process.stdin.close()
    for process in processes:
        with process:
            hits, errors = process.stdout.read(), process.stderr.read()
        assert process.returncode == 0, errors
        assert int(hits) > 0
    assert {entry.path.suffix for entry in disk_cache.entries()} == {".kernel"}


def test_a_writer_that_is_killed_leaves_the_old_entry():
    disk_cache.write(KEYS[0], b"old")
    victim = start(VICTIM)
    victim.communicate()
    assert victim.returncode == -signal.SIGXFSZ
    assert [e.size for e in disk_cache.entries() if e.path.suffix == ".tmp"] == [4096]
    assert disk_cache.read(KEYS[0]) == b"old"
    disk_cache.write(KEYS[0], b"new")
    assert disk_cache.read(KEYS[0]) == b"new"
    disk_cache.trim(0)
    assert not list(disk_cache.folder().iterdir())
