"""Refuses, before anything is launched, a call that the GPU would refuse or get wrong."""

import math

from jaxfuse.errors import JaxfuseError
from jaxfuse.ir.device_code import DeviceCode
from jaxfuse.ir.device_limits import SHARED_KIB
from jaxfuse.ir.gpu import LARGEST_BLOCK, LARGEST_GRID
from jaxfuse.runtime.binary import POINTER_BYTES, Binary

MAX_GRID = (LARGEST_GRID, 65535, 65535)
MAX_BLOCK = (LARGEST_BLOCK, LARGEST_BLOCK, 64)


def check_launch(code: DeviceCode) -> None:
    """Checks the limits that all GPUs share."""
    for what, extent, limit in (("grid", code.grid, MAX_GRID), ("block", code.block, MAX_BLOCK)):
        if not all(1 <= size <= most for size, most in zip(extent, limit)):
            raise JaxfuseError(
                f"Kernel {code.name}: {what} {extent} must be from (1, 1, 1) to {limit}."
            )
    if (threads := math.prod(code.block)) > LARGEST_BLOCK:
        raise JaxfuseError(
            f"Kernel {code.name}: block {code.block} has {threads} threads, "
            f"and the limit is {LARGEST_BLOCK}."
        )
    if code.team_blocks > 1 and (code.grid[0] % code.team_blocks or not code.is_cooperative):
        raise JaxfuseError(
            f"Kernel {code.name}: teams of {code.team_blocks} blocks would hang. "
            "They must tile the grid, and need counters that are zeroed."
        )


def check_call(code: DeviceCode, binary: Binary, operands: int, results: int) -> None:
    """Checks the launch against the GPU, and the buffers against the compiled kernel."""
    check_launch(code)
    _check_parameters(binary, operands, results)
    shared = code.shared_bytes + binary.static_shared_bytes
    # For other GPUs the driver has the last word.
    if binary.arch in SHARED_KIB and shared > (most := SHARED_KIB[binary.arch] << 10):
        raise JaxfuseError(
            f"Kernel {code.name} asks for {shared} bytes of shared memory, static and dynamic, "
            f"and a block on sm_{binary.arch} can have {most}."
        )
    if (bound := binary.most_threads) and math.prod(code.block) > bound:
        raise JaxfuseError(
            f"Kernel {code.name}: block {code.block} is past its __launch_bounds__ of {bound}."
        )


def _check_parameters(binary: Binary, operands: int, results: int) -> None:
    if binary.name not in binary.entries:
        raise JaxfuseError(
            f'The source defines no `extern "C" __global__` function named {binary.name}. '
            f"Its kernels are: {', '.join(binary.entries) or 'none'}."
        )
    parameters = binary.entries[binary.name]
    for position, parameter in enumerate(parameters, 1):
        is_pointer = parameter.size == POINTER_BYTES and not parameter.is_float
        is_table = parameter.is_struct and len(parameters) == 1
        if not (is_pointer or (is_table and parameter.size % POINTER_BYTES == 0)):
            raise JaxfuseError(
                f"Kernel {binary.name}: parameter {position} is not a pointer. "
                "Pass a scalar as an array, or through a template placeholder."
            )
    pointers = sum(parameter.size for parameter in parameters) // POINTER_BYTES
    if pointers != operands + results:
        raise JaxfuseError(
            f"Kernel {binary.name} takes {pointers} pointer(s), but is called with {operands} "
            f"operand(s) and {results} result(s). It needs one for each, in that order."
        )
