"""Hand-written kernels that the runtime's tests share."""

from pathlib import Path

import jax

from jaxfuse import runtime
from jaxfuse.ir.device_code import DeviceCode

# `axpy` for 256 floats, exported by jax 0.10.2 for sm_80 in call format 1. Never make it again:
# it stands for the programs that users have saved.
SAVED_PROGRAM = Path(__file__).with_name("axpy_format_1.jaxexport")
# Likewise a fused scan over float32[50, 300] with sums after it, exported by commit 53fd592.
SAVED_LOOP = Path(__file__).with_name("loop_format_1.jaxexport")

AXPY = """
extern "C" __global__ void axpy(const float* x, const float* y, float* out) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  out[i] = x[i] + %d * y[i];
}
"""


def axpy_code(factor=2):
    """`x + factor * y` for 256 floats."""
    return DeviceCode("axpy", AXPY % factor, (), (2, 1, 1), (128, 1, 1))


def launch(code, *operands, arch=None, aliases=None):
    """Calls a kernel whose one result is like its first operand."""
    (binary,) = runtime.compile_all([code], arch or runtime.target().arch)
    result = jax.ShapeDtypeStruct(operands[0].shape, operands[0].dtype)
    return runtime.call(code, binary, operands, [result], aliases or {})[0]
