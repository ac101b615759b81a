"""NVRTC, through CuPy's binding. Importing CuPy takes a second, so only compiling does it."""

import ctypes
import functools
import os
import re
from dataclasses import dataclass
from types import ModuleType

from jaxfuse.errors import JaxfuseError
from jaxfuse.ir.device_code import DeviceCode
from jaxfuse.runtime.binary import Binary

# The planner alone decides what contracts into an FMA, and subnormals are kept.
_OPTIONS = ("--std=c++17", "--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true")
_FIRST_VERSION_WITH_MINIMAL = (12, 4)
_FIRST_VERSION_WITH_CACHE = (12, 9)
_UNKNOWN_ARCH = "Check JAXFUSE_CUDA_ARCH. A GPU older than sm_75 needs the `cuda12` extra."
_INCLUDE = re.compile(r'^\s*#\s*include\s*[<"]([^>"]+)[>"]', re.MULTILINE)


@dataclass(frozen=True)
class Library:
    """The NVRTC in use. Patch releases report the same version, and differ in size."""

    path: str
    version: tuple[int, int]
    size: int


@functools.cache
def library() -> Library | None:
    """Finds NVRTC as CuPy does, without importing CuPy."""
    try:
        from cuda import pathfinder
    except ImportError:
        return None
    try:
        path = pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path
    except pathfinder.DynamicLibNotFoundError:
        return None
    major, minor = ctypes.c_int(), ctypes.c_int()
    ctypes.CDLL(path).nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return Library(path, (major.value, minor.value), os.path.getsize(path))


@functools.cache
def architectures(nvrtc: Library) -> tuple[int, ...]:
    """The compute capabilities that it compiles for, in order."""
    loaded, count = ctypes.CDLL(nvrtc.path), ctypes.c_int()
    loaded.nvrtcGetNumSupportedArchs(ctypes.byref(count))
    found = (ctypes.c_int * count.value)()
    loaded.nvrtcGetSupportedArchs(found)
    return tuple(sorted(found))


def options(code: DeviceCode, arch: int, nvrtc: Library) -> tuple[str, ...]:
    """The command line for `code`."""
    chosen = [f"--gpu-architecture=sm_{arch}", *_OPTIONS]
    if nvrtc.version >= _FIRST_VERSION_WITH_CACHE:
        chosen.append("--no-cache")  # its cache ignores --ftz and --prec-div
    if nvrtc.version >= _FIRST_VERSION_WITH_MINIMAL and not code.has_user_code:
        chosen.append("--minimal")  # the same machine code, about 10 ms sooner
    if _includes_other_headers(code):
        chosen += [f"--include-path={folder}" for folder in _toolkit_headers()]
    return tuple(chosen)


def binding() -> ModuleType:
    """CuPy's NVRTC module."""
    try:
        from cupy.cuda import nvrtc
    except ImportError as error:
        raise JaxfuseError(
            f"CuPy cannot be imported, so no kernel can be compiled: {error}"
        ) from error
    module: ModuleType = nvrtc
    return module


def compile_kernel(code: DeviceCode, arch: int, command_line: tuple[str, ...]) -> Binary:
    """Runs NVRTC, which releases the GIL."""
    nvrtc = binding()
    names = [name.encode() for name, _ in code.headers]
    texts = [text.encode() for _, text in code.headers]
    program = nvrtc.createProgram(code.source, f"{code.name}.cu", texts, names)
    try:
        nvrtc.compileProgram(program, list(command_line))
        # CuPy takes the image for a C string and drops its last byte.
        return Binary(code.name, arch, nvrtc.getCUBIN(program) + b"\0", nvrtc.getPTX(program))
    except nvrtc.NVRTCError as error:
        log = nvrtc.getProgramLog(program).strip() or error
        if "--gpu-architecture" in str(log):
            log = f"{log}\n{_UNKNOWN_ARCH}"
        raise JaxfuseError(f"Kernel {code.name} does not compile for sm_{arch}:\n{log}") from None
    finally:
        nvrtc.destroyProgram(program)


def _includes_other_headers(code: DeviceCode) -> bool:
    own = dict(code.headers)
    texts = (code.source, *own.values())
    return any(name not in own for text in texts for name in _INCLUDE.findall(text))


@functools.cache
def _toolkit_headers() -> list[str]:
    """The folders with cuda_fp16.h, cuda/std and their kin, which users' kernels may include."""
    from cuda import pathfinder

    found = (pathfinder.find_nvidia_header_directory(part) for part in ("cudart", "cccl"))
    return list(dict.fromkeys(filter(None, found)))
