"""Convolutions in a step, and scatters along lists of neighbours."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxfuse
from common import slow
from loops.loop_checks import assert_all_loops_fuse, assert_fuses, integers, loops_left, normal
from loops.team_programs import repeated, trained


def convolved(padding="SAME", strides=(1,), **options):
    def step(u, w):
        return u + jnp.resize(lax.conv_general_dilated(u, w, strides, padding, **options), u.shape)

    return step


CONVOLUTIONS = {
    "convolve": (jax.vmap(lambda u, w: jnp.convolve(u, w, "same"), (0, None)), (5, 30), (3,)),
    "each its own": (jax.vmap(lambda u, w: jnp.correlate(u, w, "same")), (5, 30), (5, 4)),
    "channels": (convolved(), (3, 2, 11), (2, 2, 3)),
    "strided": (convolved([(2, -1)], (2,), rhs_dilation=(2,)), (2, 2, 11), (3, 2, 3)),
    "transposed": (convolved([(1, 2)], lhs_dilation=(3,)), (2, 1, 6), (1, 1, 4)),
    "grouped": (convolved(feature_group_count=2), (2, 4, 7), (6, 2, 2)),
    "few results": (convolved("VALID", (2,), rhs_dilation=(2,)), (2, 2, 22), (3, 2, 9)),
    "image": (
        convolved(strides=(1, 1), dimension_numbers=("NHWC", "HWIO", "CWNH")),
        (2, 5, 6, 2),
        (3, 2, 2, 2),
    ),
}


@pytest.fixture(autouse=True)
def even_where_xla_is_faster(monkeypatch):
    monkeypatch.setattr(jaxfuse.planner.listing, "xla_time", lambda *_: 1e9)


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_convolution(backend, launches, name):
    step, field, weights = CONVOLUTIONS[name]
    assert_fuses(launches, repeated(step), normal(*field), normal(*weights) / 3)


@pytest.mark.parametrize("name", ["channels", slow("convolve"), slow("strided"), slow("image")])
def test_the_gradient_of_a_convolution(backend, launches, name):
    step, field, weights = CONVOLUTIONS[name]
    assert_all_loops_fuse(
        launches, trained(repeated(step), 2), normal(*field), normal(*weights) / 3
    )


def test_a_long_convolution_stays_with_xla():
    function = repeated(lambda u, w: jnp.convolve(u, w, "same"))
    assert "libraries" in loops_left(jaxfuse.explain(function, normal(200), normal(60)))[0]


def test_a_convolution_of_flags_stays_with_xla():
    function = lambda u, w: lax.fori_loop(0, 3, lambda _, u: lax.conv(u, w, (1,), "SAME"), u)
    assert loops_left(jaxfuse.explain(function, normal(2, 1, 9) > 0, normal(1, 1, 3) > 0))


SCATTERS = {
    "add": lambda u, i: u.at[i].add(u[i[::-1] % 9]),
    "subtract": lambda u, i: u.at[i].subtract(u[i % 9], mode="clip"),
    "min": lambda u, i: u.at[i].min(u[(i + 1) % 9]),
    "max": lambda u, i: u.at[i.astype(jnp.uint8)].max(u[(i + 1) % 9]),
    "set": lambda u, i: u.at[i].set(2 * u[(i + 1) % len(u)]),
    "by pairs": lambda u, i: u.at[i.reshape(4, 5), i.reshape(4, 5) // 4].add(u[0, 0]),
}


@pytest.mark.parametrize("axis", [None, 0], ids=["one list", "a list for each"])
@pytest.mark.parametrize("name", SCATTERS)
def test_a_scatter_to_many_places(backend, launches, name, axis):
    places = integers(-13, 14, 4, 20)  # some are out of range
    places = np.where(places < -11, 11, places) if name == "set" else places
    function = jax.vmap(repeated(SCATTERS[name]), (0, axis))
    assert_fuses(launches, function, normal(4, 11, 3), places if axis == 0 else places[0], others=1)


def test_elements_that_no_update_reaches_keep_their_bits(backend, launches):
    def function(u, i):
        return lax.fori_loop(0, 3, lambda _, u: u.at[i].add(u[0]), u)

    u = np.float32([np.inf, -0.0, 5, 1])
    result = jaxfuse.fuse(function)(u, np.full(20, 3))
    assert launches and result.tobytes() == np.float32([np.inf, -0.0, 5, np.inf]).tobytes()


def test_factors_reach_an_element_one_by_one():
    function = lambda u, i, x: lax.fori_loop(0, 2, lambda _, u: u.at[i].multiply(x), u)
    factors = np.float32([1e20, 1e20, 1e-20, 1e-20] * 5)
    assert not jaxfuse.fuse(function)(np.zeros(4, np.float32), np.full(20, 3), factors).any()


def test_the_forces_along_bonds(backend, launches):
    def step(x, bonds):
        stretch = lambda x: jnp.sqrt(((x[bonds[0]] - x[bonds[1]]) ** 2).sum(1) + 0.1) - 1
        return x - jax.grad(lambda x: (stretch(x) ** 2).sum())(x) / 20

    function = jax.vmap(repeated(step), (0, None))
    assert_fuses(launches, function, normal(3, 13, 3), integers(0, 13, 2, 21))
