"""The JAXFUSE_* environment variables, read and checked at each use. Empty means unset."""

import os
import re
from pathlib import Path

FALLBACKS = ("numpy", "xla", "error")
OLDEST_ARCH = 70
_SWITCH = {"1": True, "true": True, "yes": True, "on": True}
_SWITCH |= {"": False, "0": False, "false": False, "no": False, "off": False}


def disabled() -> bool:
    """Whether JAXFUSE_DISABLE asks for plain XLA everywhere."""
    value = _read("JAXFUSE_DISABLE")
    if value.lower() not in _SWITCH:
        raise ValueError(f"JAXFUSE_DISABLE must be 1 or 0, not {value!r}.")
    return _SWITCH[value.lower()]


def check_fallback(fallback: str) -> None:
    if fallback not in FALLBACKS:
        raise ValueError(f'fallback must be "numpy", "xla" or "error", not {fallback!r}.')


def default_fallback() -> str | None:
    """What JAXFUSE_FALLBACK says should run on the CPU."""
    value = _read("JAXFUSE_FALLBACK")
    if value and value.lower() not in FALLBACKS:
        raise ValueError(f"JAXFUSE_FALLBACK must be numpy, xla or error, not {value!r}.")
    return value.lower() or None


def cache_dir() -> Path:
    """The folder for compiled kernels, which need not exist yet."""
    user_cache = _read("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return _folder("JAXFUSE_CACHE_DIR") or Path(user_cache, "jaxfuse")


def dump_dir() -> Path | None:
    """The folder that receives a copy of each kernel's source, which need not exist yet."""
    return _folder("JAXFUSE_DUMP_DIR")


def cuda_arch() -> int | None:
    """The compute capability that JAXFUSE_CUDA_ARCH asks for: 90 for `90`, `9.0` or `sm_90`."""
    value = _read("JAXFUSE_CUDA_ARCH")
    if not value:
        return None
    digits = re.fullmatch(r"(?:sm_)?([0-9]{1,2})\.?([0-9])", value)
    if digits is None or (arch := int(digits[1] + digits[2])) < OLDEST_ARCH:
        raise ValueError(
            f"JAXFUSE_CUDA_ARCH must be a compute capability of {OLDEST_ARCH} or more, "
            f"such as 80 for an A100 or 90 for an H100, not {value!r}."
        )
    return arch


def _read(variable: str) -> str:
    return os.environ.get(variable, "").strip()


def _folder(variable: str) -> Path | None:
    value = _read(variable)
    if not value:
        return None
    folder = os.path.expanduser(value)
    if os.path.exists(folder) and not os.path.isdir(folder):
        raise ValueError(f"{variable} must name a folder, but {value!r} is a file.")
    return Path(folder)
