"""Compiles kernels and the emulator's own native parts with g++, cached by content on disk."""

import fcntl
import functools
import hashlib
import os
import re
import subprocess
import tempfile
from pathlib import Path

import jax

HERE = Path(__file__).parent
CACHE = Path(tempfile.gettempdir()) / f"jaxfuse-emulator-{os.getuid()}"

COMMON_FLAGS = ("-std=c++17", "-pipe", "-fno-exceptions", "-fno-rtti", "-fcf-protection=none")
KERNEL_FLAGS = (
    *COMMON_FLAGS,
    *("-O0", "-fPIC", "-w", "-ffp-contract=off", "-fno-strict-aliasing", "-fno-math-errno"),
    # Local symbols and no unwind tables leave less for the assembler and the linker to do.
    *("-fno-weak", "-fvisibility-inlines-hidden", "-fno-asynchronous-unwind-tables"),
    "-fno-stack-protector",
)
SANITIZERS = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all")

# Comments, blank lines and includes up to the first line of code.
_PREAMBLE = re.compile(r"(?:[ \t]*(?://.*|#include.*)?\n)*")
_DYNAMIC_SHARED = re.compile(
    r"extern\s+(?:__align__\(\w+\)\s+)?__shared__\s+(?:__align__\(\w+\)\s+)?"
    r"(?P<type>[^;\[]+?)\s+(?P<name>\w+)\[\];"
)


class EmulatorError(Exception):
    """A kernel does not compile for the host, or does something that is a fault on a GPU."""


def kernel_library(code, sanitize):
    """The shared library of `code`. Its leading includes come from a precompiled header."""
    flags = (*KERNEL_FLAGS, *(("-g1", *SANITIZERS) if sanitize else ("-fsanitize=alignment",)))
    preamble = _PREAMBLE.match(code.source).group()
    includes = tuple(re.findall(r"^\s*(#include.*)", preamble, re.MULTILINE))
    prelude = _prelude(code.headers, includes, flags)
    first_line = preamble.count("\n") + 1
    body = _for_host(code.source[len(preamble) :])
    text = f'#line {first_line} "{code.name}.cu"\n{body}\nEMULATOR_ENTRY({code.name})\n'

    def build(output):
        sources = ("-I", prelude.parent, "-include", prelude, "-x", "c++", "-")
        _gxx(*flags, *sources, "-shared", "-nostdlib", "-o", output, text=text)

    return _cached(CACHE / f"{_digest(prelude, text)}.so", build)


@functools.cache
def runner(sanitize):
    """The executable that loads a kernel's library and runs one launch."""
    sources = [HERE / "native" / name for name in ("runner.cc", "scheduler.cc", "runner.h")]

    def build(output):
        # Only linked against the sanitizers: instrumented, it could not switch stacks.
        libraries = ("-DEMULATOR_SANITIZE", "-lasan", "-lubsan") if sanitize else ()
        link = ("-rdynamic", "-nodefaultlibs", "-Wl,--no-as-needed", *libraries)
        _gxx(*COMMON_FLAGS, "-O1", *sources[:2], *link, "-lm", "-ldl", "-lc", "-lgcc", "-o", output)

    key = _digest(sanitize, _own_headers()["device.h"], *(path.read_text() for path in sources))
    return _cached(CACHE / f"runner-{key}", build)


def handler_library():
    """The CPU FFI handler, built against the headers of the jaxlib in use."""
    source, include = HERE / "native" / "handler.cc", jax.ffi.include_dir()

    def build(output):
        _gxx(*COMMON_FLAGS, "-w", "-fPIC", "-shared", "-I", include, source, "-o", output)

    key = _digest(source.read_text(), Path(include, "xla/ffi/api/c_api.h").read_text())
    return _cached(CACHE / f"handler-{key}.so", build)


@functools.cache
def _prelude(headers, includes, flags):
    """Writes the headers, with the emulator's in place of their namesakes, and precompiles them."""
    files = {name: _for_host(text) for name, text in headers} | _own_headers()
    files["prelude.h"] = "\n".join(['#include "device.h"', *includes, ""])
    folder = CACHE / f"include-{_digest(files, flags)}"

    def build(output):
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
        _gxx(*flags, "-I", folder, "-x", "c++-header", folder / "prelude.h", "-o", output)

    _cached(folder / "prelude.h.gch", build)
    return folder / "prelude.h"


@functools.cache
def _own_headers():
    return {path.name: path.read_text() for path in sorted((HERE / "include").iterdir())}


def _for_host(text):
    """Rewrites the one construct that no macro can: the declaration of dynamic shared memory."""
    pointer = r"auto* const \g<name> = reinterpret_cast<\g<type>*>(emulator::dynamic_shared);"
    return _DYNAMIC_SHARED.sub(pointer, text)


def _cached(path, build):
    """Builds `path` unless it exists. Of several processes one builds, and the others wait."""
    if not path.exists():
        CACHE.mkdir(mode=0o700, exist_ok=True)
        path.parent.mkdir(exist_ok=True)
        lock_path, partial = Path(f"{path}.lock"), Path(f"{path}.partial")
        with lock_path.open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                build(partial)
                partial.replace(path)
        lock_path.unlink(missing_ok=True)
    return path


def _digest(*parts):
    return hashlib.sha256(repr((_compiler_version(), parts)).encode()).hexdigest()[:32]


@functools.cache
def _compiler_version():
    return _gxx("--version")


def _gxx(*arguments, text=""):
    done = subprocess.run(["g++", *arguments], input=text, capture_output=True, text=True)
    if done.returncode:
        raise EmulatorError(f"g++ failed:\n{done.stderr[:6000]}")
    return done.stdout
