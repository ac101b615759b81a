"""What running kernels needs beside JAX. Each check gives the problem and its cure, or None."""

import importlib.util
import sys

from jaxfuse.runtime import ffi, nvrtc

INSTALL_EXTRA = (
    "Install jaxfuse with its `cuda13` extra, or with `cuda12` for a driver older than 580."
)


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
    return " ".join(filter(None, (compiler(), launcher()))) or None
