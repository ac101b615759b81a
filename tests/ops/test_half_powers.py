"""Powers with a literal exponent such as -1.5 have a form of their own."""

import jax
import numpy as np
import pytest

import jaxfuse
from jaxfuse.ir.ops import HALF_POWERS

SPECIAL = [0.0, -0.0, np.inf, -np.inf, np.nan, -2.0, 1.0, 4.0, 1e-12, 1e12, 1e-30, 1e30]


@pytest.mark.parametrize("exponent", HALF_POWERS)
def test_accuracy_and_special_cases(backend, launches, exponent):
    usual = 2 ** np.random.default_rng(0).uniform(-36, 36, 20_000)
    x = np.float32([*usual, *SPECIAL])
    got = np.asarray(jaxfuse.fuse(lambda x: jax.lax.pow(x, np.float32(exponent)))(x))
    assert HALF_POWERS[exponent] in launches[0].ops
    with np.errstate(all="ignore"):
        exact = np.float64(x) ** exponent
        ulps = abs(got - exact)[: len(usual)] / np.spacing(got[: len(usual)])
        exact[[len(usual) + 1, len(usual) + 3]] = exact[[len(usual), len(usual) + 2]]  # no sign
        assert ulps.max() <= 0.51
        np.testing.assert_allclose(got, np.float32(exact), rtol=2e-7, atol=1e-37)
