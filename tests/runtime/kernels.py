"""Hand-written kernels that the runtime's tests share."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from jaxfuse import runtime
from jaxfuse.codegen.headers import included
from jaxfuse.ir.device_code import DeviceCode

# `axpy` for 256 floats, exported by jax 0.10.2 for sm_80 in call format 1. Never make it again:
# it stands for the programs that users have saved.
SAVED_PROGRAM = Path(__file__).with_name("axpy_format_1.jaxexport")
# Likewise a fused scan over float32[50, 300] with sums after it, exported by commit 53fd592.
SAVED_LOOP = Path(__file__).with_name("loop_format_1.jaxexport")
# Likewise `heat` of FIELD in call format 2, for sm_90: 128 blocks of 384 threads and 48 KiB.
SAVED_GRID = Path(__file__).with_name("grid_format_2.jaxexport")
FIELD = np.random.default_rng(0).random((256, 256), np.float32)

AXPY = """
extern "C" __global__ void axpy(const float* x, const float* y, float* out) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  out[i] = x[i] + %d * y[i];
}
"""

# Each step moves every element into the next block, and adds one.
RELAY = """#include "grid.cuh"
extern "C" __global__ void relay(const float* x, float* y, char* scratch) {
  jf::GridBarrier<%d> team(scratch);
  float* wall = reinterpret_cast<float*>(scratch + 128);
  int size = gridDim.x * blockDim.x, i = blockIdx.x * blockDim.x + threadIdx.x;
  float value = x[i];
  for (int step = 0; step < %d; ++step) {
    wall[(i + blockDim.x) %% size] = value + 1;
    team.sync();
    value = wall[i];
    team.sync();
  }
  y[i] = value;
}
"""
RELAY_STEPS, RELAY_THREADS = 50, 1024


def axpy_code(factor=2):
    """`x + factor * y` for 256 floats."""
    return DeviceCode("axpy", AXPY % factor, (), (2, 1, 1), (128, 1, 1))


def relay(x):
    """A cooperative kernel. Two of them with a block on each multiprocessor fill a GPU."""
    blocks = x.size // RELAY_THREADS
    source = RELAY % (blocks, RELAY_STEPS)
    shape = (blocks, 1, 1), (RELAY_THREADS, 1, 1)
    team = {"team_blocks": blocks, "barrier_bytes": 128, "scratch_bytes": 128 + 4 * x.size}
    code = DeviceCode("relay", source, included(source), *shape, **team)
    (binary,) = runtime.compile_all([code], runtime.target().arch)
    scratch = jax.ShapeDtypeStruct((code.scratch_bytes,), np.uint8)
    return runtime.call(code, binary, [x], [jax.ShapeDtypeStruct(x.shape, x.dtype), scratch], {})[0]


def relayed(x, times=1):
    return np.roll(x, times * RELAY_STEPS * RELAY_THREADS) + times * RELAY_STEPS


def heat(u):
    """For a 256x256 field, its kernel is cooperative."""

    def step(_, u):
        return 0.2 * (u + sum(jnp.roll(u, shift, axis) for shift in (1, -1) for axis in (0, 1)))

    return jax.lax.fori_loop(0, 100, step, u)


def launch(code, *operands, arch=None, aliases=None):
    """Calls a kernel whose one result is like its first operand."""
    (binary,) = runtime.compile_all([code], arch or runtime.target().arch)
    result = jax.ShapeDtypeStruct(operands[0].shape, operands[0].dtype)
    return runtime.call(code, binary, operands, [result], aliases or {})[0]
