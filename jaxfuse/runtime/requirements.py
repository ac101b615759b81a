"""What running kernels needs beside JAX. Each check gives the problem and its cure, or None."""

import importlib.util
import sys

from jaxfuse import settings
from jaxfuse.runtime import devices, driver, ffi, nvrtc

INSTALL_EXTRA = (
    "Install jaxfuse with its `cuda13` extra, or with `cuda12` for a driver older than 580."
)
_OLDER_CUDA = 12
_OLDER_NVRTC = f"Install jaxfuse with its `cuda{_OLDER_CUDA}` extra, in a new environment."
_NEWER_NVRTC = "Upgrade NVRTC, which comes with jaxfuse's `cuda13` extra."


def cupy() -> str | None:
    if importlib.util.find_spec("cupy") is None:
        return f"CuPy is not installed. {INSTALL_EXTRA}"
    if importlib.util.find_spec("cuda") is None or not importlib.util.find_spec("cuda.pathfinder"):
        return f"CuPy is older than version 14. {INSTALL_EXTRA}"
    return None


def compiler() -> str | None:
    if problem := cupy():
        return problem
    return None if nvrtc.library() else f"NVRTC was not found. {INSTALL_EXTRA}"


def compatibility() -> str | None:
    """Whether NVRTC can compile for the GPU, and the driver can load what it makes."""
    library, arch = nvrtc.library(), devices.target_arch()
    if library is None or arch is None:
        return None
    return _unknown_gpu(library, arch) or _old_driver(library)


def _unknown_gpu(library: nvrtc.Library, arch: int) -> str | None:
    if arch < settings.OLDEST_ARCH:
        return (
            f"The GPU is sm_{arch}, and kernels need sm_{settings.OLDEST_ARCH} or later. "
            "If there is a later one too, show JAX only that, with CUDA_VISIBLE_DEVICES."
        )
    known = nvrtc.architectures(library)
    if arch in known:
        return None
    gpu = "JAXFUSE_CUDA_ARCH names" if settings.cuda_arch() else "The GPU is"
    cure = _OLDER_NVRTC if arch < known[0] else _NEWER_NVRTC
    return f"{gpu} sm_{arch}, for which NVRTC {_dotted(library.version)} cannot compile. {cure}"


def _old_driver(library: nvrtc.Library) -> str | None:
    generations = {devices.arch_of(device) // 10 for device in devices.cuda_devices()}
    if not generations or not (cuda := driver.version()):
        return None
    facts = f"The driver is for CUDA {_dotted(cuda)}, and NVRTC is {_dotted(library.version)}"
    if cuda[0] < library.version[0]:
        otherwise = f" Or else: {_OLDER_NVRTC}" if cuda[0] == _OLDER_CUDA else ""
        return f"{facts}, whose code it cannot load. Update the driver.{otherwise}"
    if cuda < library.version and len(generations) > 1:
        return (
            f"{facts}, whose PTX it cannot compile for the later of your GPUs. "
            "Update the driver, or show JAX only one generation, with CUDA_VISIBLE_DEVICES."
        )
    return None


def _dotted(version: tuple[int, int]) -> str:
    return "{}.{}".format(*version)


def launcher() -> str | None:
    if ffi.launcher():
        return None
    if sys.platform != "linux":
        return "jaxfuse's launcher is only built on Linux. Run kernels on a Linux machine."
    return (
        "jaxfuse's launcher was not built. Install a C++17 compiler such as g++, "
        "then install jaxfuse again with pip's --force-reinstall --no-cache-dir --no-deps."
    )


def missing() -> str | None:
    """All that keeps kernels from being compiled or launched, with the cures; else None."""
    return " ".join(filter(None, (compiler() or compatibility(), launcher()))) or None
