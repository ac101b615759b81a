"""Primitives that lower through a JAX function, branches on constants, and searches."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxfuse
from fuzz.library import lowered_through
from loops.loop_checks import LANES, STEPS, assert_fuses, assert_same, normal, reasons, repeated

pytestmark = pytest.mark.jax_facing

X, WEIGHTS = normal(LANES), normal(LANES, seed=1)


def test_parameters_constants_and_several_results(backend, launches):
    halves = lowered_through(lambda x, *, by: [x / by, x * WEIGHTS], name="add")
    function = repeated(lambda x: jnp.sin(jnp.subtract(*halves(x, by=2))))
    assert_fuses(launches, function, X)


def test_one_inside_another_and_outside_any_loop(backend, launches):
    inner = lowered_through(lambda x: [jnp.tanh(x)])
    outer = lowered_through(lambda x: [inner(x)[0] * 2, x])
    assert_fuses(launches, lambda x: jnp.multiply(*outer(x + 1)), X, loops=0, others=1)
    assert len(launches) == 1


def test_each_platform_has_its_own_rule(launches):
    rules = {"cpu": lambda x: [jnp.cos(x)], "cuda": lambda x: [jnp.sin(x)]}
    special = lowered_through(lambda x: [jnp.tanh(x)], **rules)
    function = repeated(lambda x: special(x)[0])
    with jax.default_device(jax.devices("cpu")[0]):
        assert_fuses(launches, function, X)
    assert "sin" in str(jaxfuse.explain(function, X).kernels[0].plan)


def test_in_double_precision(backend, launches):
    nudged = lowered_through(lambda x: [x + jnp.asarray(2.0**-40)])
    with jax.enable_x64():
        y = jaxfuse.fuse(repeated(lambda x: nudged(x)[0]))(np.ones(LANES))
    np.testing.assert_array_equal(y, np.full(LANES, 1 + STEPS * 2.0**-40))
    assert len(launches) == 1


def test_one_with_no_kernel_form_stays_with_xla():
    spectrum = lowered_through(lambda x: [jnp.fft.fft(x).real / LANES])
    function = repeated(lambda x: spectrum(x)[0] + x / 2)
    assert_same(jaxfuse.fuse(function), function, X)
    assert "fft" in reasons(function, X)


@pytest.mark.parametrize(
    ("op", "dtype", "shape"),
    [(lax.max, "f4", (4, 0)), (lax.min, "?", (4, 9)), (lax.bitwise_or, "i4", (4, 9))],
)
def test_a_reduction_by_a_plain_op_counts_its_initial_value(op, dtype, shape):
    function = lambda x, first: lax.reduce(x, first, lambda a, b: op(a, b), [1])
    assert_same(
        jaxfuse.fuse(function), function, (normal(*shape) * 3).astype(dtype), np.ones((), dtype)
    )


def test_a_reduction_over_no_dimension_does_not():
    function = lambda x: 2 * lax.reduce(x, 0.3, lax.max, ()) + 1
    assert_same(jaxfuse.fuse(function), function, X)


# ---- Branches on constants ----


def switched(which):
    return lambda x: lax.switch(which(), [jnp.sin, jnp.cos, jnp.tanh], x * 2) + 1


CONSTANTS = {
    "sum": lambda: jnp.sum(jnp.arange(4) > 2),
    "out_of_range": lambda: lax.neg(7),
    "wraps_around": lambda: lax.mul(np.int8(43), np.int8(6)),
    "nan": lambda: (lax.div(0.0, 0.0) >= 0).astype(int),
}


@pytest.mark.parametrize("name", CONSTANTS)
def test_a_branch_on_a_constant_is_folded(launches, name):
    assert_fuses(launches, switched(CONSTANTS[name]), X, loops=0, others=1)
    assert not reasons(switched(CONSTANTS[name]), X)


def test_a_branch_on_an_input_is_not():
    function = lambda x: switched(lambda: (x[0] * 0 == 0).astype(int))(x)
    for x in (X, X * np.nan):
        assert_same(jaxfuse.fuse(function), function, x)
    assert "XLA chooses the branch" in reasons(function, X)


# ---- Searches ----

ORDERED = np.float32([-np.inf, -1, -0.0, 0.0, 0.0, -0.0, 2, np.inf, np.nan, np.nan])


def test_a_search_among_nans_zeros_and_infinities(backend, launches):
    def function(table, keys):
        return [jnp.searchsorted(table, keys, side) for side in ("left", "right")]

    assert_same(jaxfuse.fuse(function), function, ORDERED, np.resize([*ORDERED, *-ORDERED], LANES))
    assert launches
    assert not reasons(function, ORDERED, X)
