"""A complex number over a real one has a form of its own, with the bits of the general one."""

import itertools

import numpy as np
import pytest
from jax import lax

import jaxfuse
from jaxfuse.ir.ops import DIV_BY_REAL

PARTS = np.float32([0.0, -0.0, np.inf, -np.inf, np.nan, -3.0, 0.7, 1e-30, 1e38, 1e-42])


def assert_same_bits(got, want):
    got, want = (np.asarray(z).view(np.float32) for z in (got, want))
    np.testing.assert_array_equal(got, want)
    np.testing.assert_array_equal(*(np.signbit(x[~np.isnan(x)]) for x in (got, want)))


def operands():
    usual = np.random.default_rng(0).normal(size=(3000, 3))
    triples = np.float32([*itertools.product(PARTS, repeat=3), *usual])
    return triples[:, :2].copy().view(np.complex64)[:, 0], triples[:, 2]


def test_by_an_array(backend, launches):
    z, x = operands()
    got = jaxfuse.fuse(lambda z, x: z / x)(z, x)
    assert_same_bits(got, jaxfuse.fuse(lambda z, w: z / w)(z, x.astype(np.complex64)))
    assert [DIV_BY_REAL in kernel.ops for kernel in launches] == [True, False]


@pytest.mark.parametrize("divisor", [3, -0.0, np.inf, complex(3, -0.0), 3 + 1j])
def test_by_a_literal(backend, launches, divisor):
    (z, _), w = operands(), np.complex64(divisor)
    got = jaxfuse.fuse(lambda z: lax.div(z, w))(z)
    assert_same_bits(got, jaxfuse.fuse(lambda z, w: z / w)(z, np.full_like(z, w)))
    assert (DIV_BY_REAL in launches[0].ops) == (not isinstance(divisor, complex))
