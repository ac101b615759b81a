"""Products that name an algorithm, and what they mean in ops that every CPU runs.

XLA has few algorithms on the CPU, and which depends on its version and on the shapes. So a program
calls `dot_by`, which is a product with the algorithm for jaxfuse, and spelled out for the referee.
"""

import jax
import jax.numpy as jnp
from jax import lax

# They get only operands that every algorithm holds exactly: a CPU may skip their rounding.
PRESETS = (
    "F32_F32_F32",
    "BF16_BF16_F32",
    "BF16_BF16_F32_X3",
    "BF16_BF16_F32_X6",
    "F16_F16_F32",
    "TF32_TF32_F32",
)


def _dot_by(algorithm, x, y, dims, ambient=False):
    """`algorithm` is the name of a preset, or the dtype that the operands are rounded to."""
    if ambient:
        with jax.default_matmul_precision(algorithm):
            return lax.dot_general(x, y, dims)
    if isinstance(algorithm, str):
        return lax.dot_general(x, y, dims, lax.DotAlgorithmPreset[algorithm])
    return lax.dot_general(x, y, dims, lax.DotAlgorithm(algorithm, algorithm, jnp.float32))


def _spelled_out(algorithm, x, y, dims, ambient=False):
    if not isinstance(algorithm, str):
        info = jnp.finfo(algorithm)
        x, y = (lax.reduce_precision(v, info.nexp, info.nmant) for v in (x, y))
    return lax.dot_general(x, y, dims, "highest")


def names(spelled_out):
    """What a program's source needs among its globals."""
    return {"dot_by": _spelled_out if spelled_out else _dot_by}


def occur_in(source):
    return "dot_by(" in source


def is_refusal(error):
    """Whether JAX or XLA may be saying that the device lacks an algorithm. XLA has many ways to."""
    from_xla = isinstance(error, jax.errors.JaxRuntimeError)
    return from_xla or "not supported by dot_general" in str(error)
