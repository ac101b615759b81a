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
# A whole program is judged over all its outputs together, with room for XLA's TF32 products.
PROGRAM_TOLERANCE = 1e-3
# The share of a program's values that may differ instead, where a last bit can flip a choice.
FLIPPED_SHARE = 1e-3


def compare(workload, results, expected):
    """The error and the tolerance of the output that comes closest to failing, or fails worst."""
    pairs = list(zip(jax.tree.leaves(results), jax.tree.leaves(expected), strict=True))
    sums = jax.device_get([comparator(b.shape, b.dtype, workload.flips)(a, b) for a, b in pairs])
    dtypes, details = [b.dtype for _, b in pairs], {}
    if workload.flips:
        differing, values = np.sum(sums, 0)
        errors = [(float(differing / values), FLIPPED_SHARE)]
    elif workload.family in ("programs", "fields", "stress"):
        errors = _judge_together(workload, sums, dtypes)
        # A large loss can hide a wrong gradient from the check, so that is left to be seen.
        alone = [_judge(workload, *pair, dtype)[0] for pair, dtype in zip(sums, dtypes)]
        details = {"worst_output_error": max(alone)}
    elif workload.family == "model":
        # These compute in bfloat16 whatever their outputs' type, and some gradients are zero but
        # for rounding. So the loss is one vector, and the gradients are another.
        split = len(jax.tree.leaves(expected[0]))
        errors = [(_ratio(*np.sum(part, 0)), TOLERANCES[16]) for part in np.split(sums, [split])]
    else:
        errors = [_judge(workload, *pair, dtype) for pair, dtype in zip(sums, dtypes)]
    error, tolerance = max(errors, key=lambda pair: pair[0] / max(pair[1], 1e-30))
    return {"error": error, "tolerance": tolerance, "ok": error <= tolerance} | details


@functools.cache
def comparator(shape, dtype, counting=False):
    """Compiles (a, b) -> (|a - b|^2, |b|^2), or for integers (unequal elements, all elements).

    With `counting`, floats are counted too, as unequal where they are not within the tolerance.
    """

    def sums(a, b):
        if not jnp.issubdtype(dtype, jnp.inexact):
            return jnp.array([jnp.sum(a != b), a.size], jnp.float32)
        wide = jnp.complex64 if jnp.issubdtype(dtype, jnp.complexfloating) else jnp.float32
        a, b = a.astype(wide), b.astype(wide)
        if counting:
            close = jnp.abs(a - b) <= _program_tolerance([dtype]) * jnp.abs(b)
            # No flipped choice explains a NaN or an infinity.
            unequal = jnp.where(jnp.isfinite(a), jnp.where(close, 0, 1), jnp.inf)
            return jnp.array([jnp.sum(unequal), a.size], jnp.float32)
        return jnp.array([jnp.sum(jnp.abs(a - b) ** 2), jnp.sum(jnp.abs(b) ** 2)])

    array = jax.ShapeDtypeStruct(shape, dtype)
    return jax.jit(sums).lower(array, array).compile()


def _judge(workload, difference, total, dtype):
    if jnp.issubdtype(dtype, jnp.inexact):
        return _ratio(difference, total), TOLERANCES[jnp.finfo(dtype).bits]
    return float(difference / total), UNEQUAL_INTEGERS.get(workload.name, 0.0)


def _judge_together(workload, sums, dtypes):
    """One error for all floats, and one for each output of integers."""
    floats, errors = np.zeros(2), []
    for pair, dtype in zip(sums, dtypes):
        if jnp.issubdtype(dtype, jnp.inexact):
            floats += pair
        else:
            errors.append(_judge(workload, *pair, dtype))
    return [(_ratio(*floats), _program_tolerance(dtypes)), *errors]


def _program_tolerance(dtypes):
    narrow = any(dtype in (jnp.bfloat16, jnp.float16) for dtype in dtypes)
    return TOLERANCES[16] if narrow else PROGRAM_TOLERANCE


def _ratio(difference, total):
    if difference == 0:
        return 0.0
    defined = math.isfinite(difference) and 0 < total < math.inf
    return math.sqrt(difference / total) if defined else math.inf
