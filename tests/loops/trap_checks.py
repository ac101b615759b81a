"""What the tests of traps share: a check, numbers that pass or fail it, and its error."""

import equinox as eqx
import jax
import numpy as np
import pytest
from jax import lax

from loops.loop_checks import LANES, integers

SAFE = integers(0, 9, LANES)
ONE_BAD, ALL_BAD = np.where(np.arange(LANES) == 77, -9, SAFE), SAFE - 20


def repeated(step, steps=4):
    return lambda x: lax.fori_loop(0, steps, lambda _, x: step(x), x)


def checked(x):
    return eqx.error_if(x, x < 0, "a negative number")


def assert_check_fails(fused, *args):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="a negative number"):
        jax.block_until_ready(fused(*args))
