"""Asks the NVIDIA driver for its version, and for the limits of a device."""

import ctypes
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_int, c_uint, c_void_p
from typing import Any

from jaxfuse.errors import JaxfuseError
from jaxfuse.ir.device_limits import FEW_POINTERS, LARGEST_CLUSTER, MOST_POINTERS, DeviceLimits
from jaxfuse.ir.gpu import LARGEST_BLOCK
from jaxfuse.ir.powers import power_below

LARGE_PARAMETERS_FROM = (12, 1)  # the CUDA of driver 530

# Values of the driver's enumerations, which are part of its stable ABI.
_RESIDENT_THREADS, _COOPERATIVE_LAUNCH, _SHARED_BYTES_OPT_IN = 39, 95, 97
_RESIDENT_BLOCKS, _CLUSTER_LAUNCH = 106, 120
_FUNCTION_DYNAMIC_SHARED_BYTES = 8

_EMPTY_KERNEL = b".version 7.8\n.target sm_90\n.address_size 64\n.visible .entry empty() { ret; }\n"


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attribute_count", c_uint),
    )


@functools.cache
def library() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


def version() -> tuple[int, int] | None:
    """The newest CUDA that the driver supports, if there is a driver."""
    if library() is None:
        return None
    number = _result_of("cuDriverGetVersion", c_int).value
    return number // 1000, number % 1000 // 10


@functools.cache
def limits_of(ordinal: int) -> DeviceLimits:
    """Of a device that JAX has opened."""
    device = _result_of("cuDeviceGet", c_int, ordinal)

    def attribute(number: int) -> int:
        return int(_result_of("cuDeviceGetAttribute", c_int, number, device).value)

    shared_bytes, cuda = attribute(_SHARED_BYTES_OPT_IN), version()
    has_large_parameters = cuda and cuda >= LARGE_PARAMETERS_FROM
    return DeviceLimits(
        shared_bytes,
        attribute(_RESIDENT_THREADS),
        attribute(_RESIDENT_BLOCKS),
        _largest_cluster(device, shared_bytes) if attribute(_CLUSTER_LAUNCH) else 1,
        MOST_POINTERS if has_large_parameters else FEW_POINTERS,
        bool(attribute(_COOPERATIVE_LAUNCH)),
    )


def _largest_cluster(device: c_int, shared_bytes: int) -> int:
    """Of blocks that each fill a multiprocessor. The driver tells that only for a loaded kernel."""
    config = _LaunchConfig((LARGEST_CLUSTER, 1, 1), (LARGEST_BLOCK, 1, 1), shared_bytes)
    with _current(device):
        try:
            module = _result_of("cuModuleLoadData", c_void_p, _EMPTY_KERNEL)
        except JaxfuseError:  # it has no compiler for PTX, as under CUDA_DISABLE_PTX_JIT
            return 1
        try:
            kernel = _result_of("cuModuleGetFunction", c_void_p, module, b"empty")
            _call("cuFuncSetAttribute", kernel, _FUNCTION_DYNAMIC_SHARED_BYTES, shared_bytes)
            size = _result_of("cuOccupancyMaxPotentialClusterSize", c_int, kernel, byref(config))
        finally:
            _call("cuModuleUnload", module)
    return min(power_below(size.value), LARGEST_CLUSTER)


@contextmanager
def _current(device: c_int) -> Iterator[None]:
    """Enters the context that JAX has on the device."""
    _call("cuCtxPushCurrent_v2", _result_of("cuDevicePrimaryCtxRetain", c_void_p, device))
    try:
        yield
    finally:
        _result_of("cuCtxPopCurrent_v2", c_void_p)
        _call("cuDevicePrimaryCtxRelease_v2", device)


def _result_of(function: str, kind: type[c_int | c_void_p], *arguments: Any) -> Any:
    """The driver returns a result through its first parameter."""
    result = kind()
    _call(function, byref(result), *arguments)
    return result


def _call(function: str, *arguments: Any) -> None:
    if error := getattr(library(), function)(*arguments):
        raise JaxfuseError(
            f"The NVIDIA driver answered {function} with error {error}. Check it with nvidia-smi."
        )
