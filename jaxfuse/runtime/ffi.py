"""Emits calls to the C++ launcher, and makes it known to XLA."""

import ctypes
import functools
import logging
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxfuse import compat
from jaxfuse.ir.device_code import DeviceCode
from jaxfuse.runtime import limits
from jaxfuse.runtime.binary import Binary

TARGET_NAME = "jaxfuse_launch"
PLAIN_FORMAT, COOPERATIVE_FORMAT = 1, 2

_logger = logging.getLogger(__name__)
_LIBRARY = Path("jaxfuse", "runtime", "libjaxfuse_launcher.so")


@functools.cache
def launcher() -> ctypes.CDLL | None:
    """The launcher, if it was built.

    An editable install, or a checkout that shadows the installed package, has its Python files
    in one place and the library in another on the import path.
    """
    for root in (str(Path(__file__).parents[2]), *sys.path):
        path = Path(root, _LIBRARY).absolute()
        try:
            if path.is_file():
                return ctypes.CDLL(str(path))
        except OSError as error:
            _logger.warning("The launcher %s cannot be loaded: %s", path, error)
    return None


@functools.cache
def register() -> None:
    """Lets XLA run jaxfuse's calls, also those of saved programs. Starts no backend."""
    if library := launcher():
        jax.ffi.register_ffi_target(
            "jaxfuse_registrar", jax.ffi.pycapsule(registrar(library)), "CUDA"
        )


def registrar(library: ctypes.CDLL) -> Any:
    """The handler that in turn registers `TARGET_NAME`. launcher/registration.h says why."""
    if compat.HAS_RECORD_STAGE:
        return library.jaxfuse_register_with_record
    return library.jaxfuse_register


def loaded_modules() -> int:
    """How many CUDA modules the launcher holds, over all devices."""
    library = launcher()
    return int(library.jaxfuse_loaded_modules()) if library else 0


def recorded_launches() -> int:
    """How many launches have become plain nodes of XLA's CUDA graphs."""
    library = launcher()
    return int(library.jaxfuse_recorded_launches()) if library else 0


def attributes(code: DeviceCode, binary: Binary, buffers: int) -> dict[str, Any]:
    """The call's attributes, which launcher/call.h reads. They hold all that it needs.

    A call has the oldest format that can express it, so that older releases can run it too.
    """
    plain = {
        "version": np.int64(PLAIN_FORMAT),
        "name": binary.name,
        "hash": binary.digest,
        "arch": np.int64(binary.arch),
        "cubin": binary.cubin,
        "ptx": binary.ptx,
        "grid": np.array(code.grid, np.int64),
        "block": np.array(code.block, np.int64),
        "shared_bytes": np.int64(code.shared_bytes),
        "cluster": np.int64(code.cluster),
        "buffers": np.int64(buffers),
    }
    if not code.is_cooperative:
        return plain | {"early": np.int64(binary.waits_for_predecessors)}
    return plain | {
        "version": np.int64(COOPERATIVE_FORMAT),
        "barrier_bytes": np.int64(code.barrier_bytes),
        "probe": np.int64(0),
    }


def call(
    code: DeviceCode,
    binary: Binary,
    operands: Sequence[jax.Array],
    results: Sequence[jax.ShapeDtypeStruct],
    aliases: Mapping[int, int],
) -> Sequence[jax.Array]:
    """Launches the kernel, or under a trace emits its call. `aliases` maps operands to results."""
    limits.check_call(code, binary, len(operands), len(results))
    register()
    launch = jax.ffi.ffi_call(TARGET_NAME, list(results), input_output_aliases=dict(aliases))
    return launch(*operands, **attributes(code, binary, len(operands) + len(results)))


def fits(code: DeviceCode, binary: Binary) -> jax.Array:
    """Whether the GPU that runs the program can hold all blocks of a cooperative kernel."""
    register()
    probe = jax.ffi.ffi_call(TARGET_NAME, jax.ShapeDtypeStruct((), np.int32))
    return probe(**attributes(code, binary, 1) | {"probe": np.int64(1)}) != 0
