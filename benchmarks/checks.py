"""Compares a result with `jax.jit`'s, on the device."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

# Relative L2 error, by the bits of a float. Integers must be equal.
TOLERANCES = {64: 1e-4, 32: 1e-4, 16: 2e-2, 8: 3e-2}
# The last bit of a product decides when a point near the set's border escapes.
UNEQUAL_INTEGERS = {"mandelbrot": 0.01}


def compare(workload, results, expected):
    """The error and the tolerance of the output that comes closest to failing, or fails worst."""
    pairs = zip(jax.tree.leaves(results), jax.tree.leaves(expected), strict=True)
    sums = jax.device_get([comparator(b.shape, b.dtype)(a, b) for a, b in pairs])
    if workload.family == "model":
        # These compute in bfloat16 whatever their outputs' type, and some gradients are zero but
        # for rounding. So the loss is one vector, and the gradients are another.
        split = len(jax.tree.leaves(expected[0]))
        errors = [(_ratio(*np.sum(part, 0)), TOLERANCES[16]) for part in np.split(sums, [split])]
    else:
        leaves = zip(sums, jax.tree.leaves(expected), strict=True)
        errors = [_judge(workload, *pair, leaf.dtype) for pair, leaf in leaves]
    error, tolerance = max(errors, key=lambda pair: pair[0] / max(pair[1], 1e-30))
    return {"error": error, "tolerance": tolerance, "ok": error <= tolerance}


@functools.cache
def comparator(shape, dtype):
    """Compiles (a, b) -> (|a - b|^2, |b|^2), or for integers (unequal elements, all elements)."""

    def sums(a, b):
        if not jnp.issubdtype(dtype, jnp.inexact):
            return jnp.array([jnp.sum(a != b), a.size], jnp.float32)
        wide = jnp.complex64 if jnp.issubdtype(dtype, jnp.complexfloating) else jnp.float32
        a, b = a.astype(wide), b.astype(wide)
        return jnp.array([jnp.sum(jnp.abs(a - b) ** 2), jnp.sum(jnp.abs(b) ** 2)])

    array = jax.ShapeDtypeStruct(shape, dtype)
    return jax.jit(sums).lower(array, array).compile()


def _judge(workload, difference, total, dtype):
    if jnp.issubdtype(dtype, jnp.inexact):
        return _ratio(difference, total), TOLERANCES[jnp.finfo(dtype).bits]
    return float(difference / total), UNEQUAL_INTEGERS.get(workload.name, 0.0)


def _ratio(difference, total):
    if difference == 0:
        return 0.0
    defined = math.isfinite(difference) and 0 < total < math.inf
    return math.sqrt(difference / total) if defined else math.inf
