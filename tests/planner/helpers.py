"""What the planner's tests share."""

import jax
import numpy as np

import jaxfuse


def whole_numbers(*shape, dtype=np.float32, seed=0):
    """Sums and products of these are exact, in any order."""
    return np.random.default_rng([seed, *shape]).integers(-4, 5, shape).astype(dtype)


def kernels_of(function, *args):
    return jaxfuse.explain(function, *args).kernels


def reasons_of(function, *args):
    return {left.primitive: left.reason for left in jaxfuse.explain(function, *args).left_to_xla}


def assert_as_in_jax(function, *args, rtol=0):
    """A fresh wrapper each time, so that no earlier lowering is reused."""
    got = jaxfuse.fuse(lambda *xs: function(*xs))(*args)
    want = jax.jit(function)(*args)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        if rtol:
            np.testing.assert_allclose(a, b, rtol=rtol, atol=rtol)
        else:
            np.testing.assert_array_equal(*(np.asarray(x, np.float64) for x in (a, b)))
    return got
