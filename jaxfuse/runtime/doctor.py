"""Checks, one by one, all that running kernels needs, and names the cure for what is missing."""

import importlib.metadata
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import jax
import jaxlib
import numpy as np

from jaxfuse import settings
from jaxfuse.errors import JaxfuseError
from jaxfuse.ir.device_code import DeviceCode
from jaxfuse.runtime import compiler, devices, disk_cache, driver, ffi, nvrtc, requirements

_OLDEST_JAX, _FIRST_UNSUPPORTED_JAX = (0, 10, 2), (0, 13)
_PROBE_THREADS = 128
_PROBE = DeviceCode(
    name="jaxfuse_doctor",
    source='extern "C" __global__ void jaxfuse_doctor(const int* x, int* y) '
    "{ y[threadIdx.x] = 2 * x[threadIdx.x] + 1; }",
    headers=(),
    grid=(1, 1, 1),
    block=(_PROBE_THREADS, 1, 1),
)


@dataclass(frozen=True)
class Finding:
    """The outcome of one check: what was found, or the problem and its cure."""

    subject: str
    ok: bool
    text: str


class _Problem(Exception):
    """A check failed. The message names the cure."""


def examine() -> Iterator[Finding]:
    """Runs the checks in the order in which they depend on each other."""
    checks: dict[str, Callable[[], str]] = {
        "settings": _settings,
        "JAX": _jax,
        "driver": _driver,
        "GPU": _gpu,
        "limits": _limits,
        "CuPy": _cupy,
        "NVRTC": _nvrtc,
        "launcher": _launcher,
        "cache": _cache,
        "kernel": _kernel,
    }
    for subject, check in checks.items():
        try:
            yield Finding(subject, True, check())
        except (_Problem, JaxfuseError, jax.errors.JaxRuntimeError) as problem:
            yield Finding(subject, False, str(problem))
            if subject == "settings":
                return  # later checks would trip over the same variable


def _settings() -> str:
    try:
        settings.default_fallback()
        settings.cache_dir()
        settings.dump_dir()
        settings.cuda_arch()
        disabled = settings.disabled()
    except ValueError as error:
        raise _Problem(error) from error
    return "JAXFUSE_DISABLE is set, so all runs in XLA" if disabled else "valid"


def _jax() -> str:
    found = f"jax {jax.__version__}, jaxlib {jaxlib.__version__}"
    version = tuple(map(int, re.findall(r"\d+", jax.__version__)[:3]))
    if not _OLDEST_JAX <= version < _FIRST_UNSUPPORTED_JAX:
        raise _Problem(f"{found} is not supported. Install jax>=0.10.2,<0.13.")
    return found


def _driver() -> str:
    version = driver.version()
    if version is None:
        raise _Problem(
            "No NVIDIA driver (libcuda.so.1) was found. Install it, or start the container "
            "with access to the GPU. Without one, jaxfuse runs on the CPU only."
        )
    return "supports CUDA {}.{}".format(*version)


def _gpu() -> str:
    gpus = devices.cuda_devices()
    if not gpus:
        raise _Problem(
            "JAX sees no NVIDIA GPU. If there is one, check CUDA_VISIBLE_DEVICES and "
            f"JAX_PLATFORMS, or JAX's CUDA plugin is missing. {requirements.INSTALL_EXTRA}"
        )
    return ", ".join(f"{gpu.device_kind} (compute {gpu.compute_capability})" for gpu in gpus)


def _limits() -> str:
    gpu = devices.target()
    if gpu is None:
        return "no GPU to ask"
    return (
        f"{gpu.multiprocessors} multiprocessors of {gpu.resident_threads} threads, "
        f"{gpu.shared_bytes >> 10} KiB of shared memory, clusters of {gpu.largest_cluster}, "
        f"{gpu.limits.pointers} arrays in a kernel"
    )


def _cupy() -> str:
    if problem := requirements.cupy():
        raise _Problem(problem)
    names = sorted(set(importlib.metadata.packages_distributions().get("cupy", ())))
    if len(names) > 1:
        raise _Problem(f"{' and '.join(names)} overwrite each other. Reinstall only one of them.")
    nvrtc.binding()
    return ", ".join(f"{name} {importlib.metadata.version(name)}" for name in names) or "imports"


def _nvrtc() -> str:
    library = nvrtc.library()
    if library is None:
        raise _Problem(f"NVRTC was not found. {requirements.INSTALL_EXTRA}")
    if problem := requirements.compatibility():
        raise _Problem(problem)
    return "{}.{} at {}".format(*library.version, library.path)


def _launcher() -> str:
    library = ffi.launcher()
    if library is None:
        raise _Problem(requirements.launcher())
    return str(library._name)


def _cache() -> str:
    if problem := disk_cache.problem():
        raise _Problem(f"{problem}. Set JAXFUSE_CACHE_DIR to a folder of your own.")
    return str(disk_cache.folder())


def _kernel() -> str:
    gpus, target = devices.cuda_devices(), devices.target()
    if not gpus or target is None or requirements.missing():
        raise _Problem("None was run, because of the problems above.")
    (binary,) = compiler.compile_all([_PROBE], target.arch)
    x = np.arange(_PROBE_THREADS, dtype=np.int32)
    result = jax.ShapeDtypeStruct(x.shape, x.dtype)
    probe = jax.jit(lambda x: ffi.call(_PROBE, binary, [x], [result], {})[0])
    for gpu in gpus:
        if not np.array_equal(probe(jax.device_put(x, gpu)), 2 * x + 1):
            raise _Problem(f"It gave wrong results on {gpu}. Check the GPU with nvidia-smi.")
    return f"compiled for sm_{target.arch}, and ran correctly on {len(gpus)} GPU(s)"
