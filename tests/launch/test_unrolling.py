"""Short inner scans are unrolled wholly where their steps, as constants, simplify them."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxfuse
from loops.loop_checks import LANES, assert_fuses, normal


def runge_kutta(stages, slope=jnp.sin):
    """The stages run backwards through their array, which takes an opaque index if rolled."""

    def solve(y, weights):
        def stage(y, i, ks):
            return ks.at[stages - 1 - i].set(slope(y + weights[i] @ ks))

        def step(y, _):
            ks = jnp.zeros((stages, y.size))
            ks = lax.fori_loop(0, stages, lambda i, ks: stage(y, i, ks), ks)
            return y + ks.mean(0), None

        return lax.scan(step, y, length=5)[0]

    return jax.vmap(solve, (0, None))


def shrunk(y):
    return lax.while_loop(lambda y: y @ y > 1, lambda y: y / 2, y)


def arguments(stages, width):
    return normal(LANES, width), normal(stages, stages) / stages


def kernel_of(function, *args):
    (kernel,) = jaxfuse.explain(function, *args).kernels
    return kernel


@pytest.mark.parametrize(("width", "slope"), [(2, jnp.sin), (12, jnp.sin), (2, shrunk)])
def test_unrolled_stages_are_right(width, slope, backend, launches):
    assert_fuses(launches, runge_kutta(6, slope), *arguments(6, width))


@pytest.mark.parametrize(("width", "slope"), [(2, jnp.sin), (12, jnp.sin), (2, shrunk)])
def test_stages_leave_no_select_and_no_computed_index(width, slope):
    y, weights = arguments(6, width)
    kernel = kernel_of(runge_kutta(6, slope), jnp.tile(y, (300, 1)), weights)
    assert "inner loops unrolled" in kernel.launch.schedule
    assert "jf::select" not in kernel.source
    assert "opaque" not in kernel.source
    assert not re.search(r"local\d+ \+ i", kernel.source)


def test_a_long_scan_stays_a_loop():
    kernel = kernel_of(runge_kutta(17), *arguments(17, 1))
    assert "inner loops unrolled" not in kernel.launch.schedule


def test_a_scan_that_ignores_its_step_stays_a_loop():
    substeps = lambda y, _: (lax.fori_loop(0, 4, lambda _, y: jnp.sin(y), y), None)
    kernel = kernel_of(lambda y: lax.scan(substeps, y, length=5)[0], normal(LANES))
    assert "inner loops unrolled" not in kernel.launch.schedule


def test_unrolling_keeps_within_the_budget():
    def long_slope(y):
        for _ in range(30):
            y = jnp.tanh(y)
        return y

    kernel = kernel_of(runge_kutta(16, long_slope), *arguments(16, 2))
    assert "inner loops unrolled" not in kernel.launch.schedule
