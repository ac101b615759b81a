"""Runs one launch of a kernel on NumPy arrays."""

import functools
import math
import struct
import subprocess

import jax
import numpy as np

from emulator import build
from emulator.build import EmulatorError


@functools.cache
def has_gpu():
    return jax.default_backend() == "gpu"


def run_code(code, operands, results, aliases=None, sanitize=False):
    """The results of `code`: from the GPU if there is one and `sanitize` is off, else emulated.

    `results` are ShapeDtypeStructs, and `aliases` maps an operand's index to a result's.
    """
    if has_gpu() and not sanitize:
        return _run_on_gpu(code, operands, results, aliases or {})
    return emulate(code, operands, results, aliases, sanitize)


def emulate(code, operands, results, aliases=None, sanitize=False):
    """Like `run_code`, but always on the host."""
    inputs = [np.asarray(operand).tobytes() for operand in operands]
    sizes = [math.prod(result.shape) * result.dtype.itemsize for result in results]
    outputs = run_on_bytes(code, inputs, sizes, aliases or {}, sanitize)
    return [
        np.frombuffer(output, result.dtype).reshape(result.shape).copy()
        for output, result in zip(outputs, results, strict=True)
    ]


def run_on_bytes(code, inputs, result_sizes, aliases, sanitize):
    """Runs `code` in a process of its own, so that no fault in it can harm the tests."""
    sizes = [*map(len, inputs), *result_sizes]
    partners = [-1] * len(sizes)
    for operand, result in aliases.items():
        parameter = len(inputs) + result
        if sizes[operand] != sizes[parameter]:
            raise EmulatorError(f"operand {operand} and its alias, result {result}, differ in size")
        partners[operand], partners[parameter] = parameter, operand
    launch = (*code.grid, *code.block, code.shared_bytes, code.cluster, code.team_blocks)
    scratch = (bool(code.scratch_bytes or code.barrier_bytes), code.barrier_bytes)
    request = [
        struct.pack("13I", *launch, *scratch, len(inputs), len(result_sizes)),
        *(struct.pack("2q", *parameter) for parameter in zip(sizes, partners, strict=True)),
        *inputs,
    ]
    command = [build.runner(sanitize), build.kernel_library(code, sanitize)]
    done = subprocess.run(command, input=b"".join(request), capture_output=True)
    if done.returncode:
        cause = done.stderr.decode(errors="replace")[:4000] or f"exit status {done.returncode}"
        raise EmulatorError(f"kernel {code.name}: {cause}")
    ends = np.cumsum(result_sizes)
    return [done.stdout[end - size : end] for size, end in zip(result_sizes, ends, strict=True)]


def _run_on_gpu(code, operands, results, aliases):
    from jaxfuse import runtime

    (binary,) = runtime.compile_all([code], runtime.target().arch)
    with jax.enable_x64(), jax.default_device(jax.devices("gpu")[0]):
        call = jax.jit(lambda *arrays: runtime.call(code, binary, arrays, results, aliases))
        return [np.array(result) for result in call(*operands)]
