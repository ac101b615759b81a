"""Runs a function fused and plain on four CPU devices, and compares values and collectives."""

import re
from collections import Counter

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding

import jaxfuse

_COLLECTIVE = re.compile(
    r" (all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("
)


def make_mesh(kind, **sizes):
    """`kind` is "Auto" or "Explicit", or one of them for each axis."""
    sizes = sizes or {"x": 4}
    kinds = [kind] * len(sizes) if isinstance(kind, str) else kind
    types = tuple(getattr(AxisType, name) for name in kinds)
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), types, devices=jax.devices("cpu"))


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def place(mesh, array, *axes):
    return jax.device_put(array, NamedSharding(mesh, jax.P(*axes)))


def collectives(compiled):
    return Counter(_COLLECTIVE.findall(compiled.as_text()))


def compare(function, *args, around=lambda f: f, tolerance=1e-5, added=(), **options):
    """Checks `around(fuse(function))` against `around(function)`, and gives it compiled.

    `added` are the collectives that it may have beyond those of the plain one.
    """
    plain, fused = (
        jax.jit(around(f), **options).lower(*args).compile()
        for f in (function, jaxfuse.fuse(function))
    )
    assert not collectives(fused) - collectives(plain) - Counter(added)
    expected = jax.block_until_ready(plain(*args))
    for got, want in zip(*map(jax.tree.leaves, (fused(*args), expected)), strict=True):
        assert got.dtype == want.dtype
        assert got.sharding.is_equivalent_to(want.sharding, want.ndim)
        got, want = _values(got), _values(want)
        if want.dtype.kind == "f":
            np.testing.assert_allclose(got, want, atol=tolerance * np.abs(want).max())
        else:
            np.testing.assert_array_equal(got, want)
    return fused


def _values(array):
    is_key = jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(array) if is_key else array)


def shapes(backend):
    """The operand shapes of the launches so far, with how often each came."""
    return Counter(tuple(sorted(operands)) for _, operands in backend.received)
