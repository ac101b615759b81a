"""Carries that are dead or never change leave the loop, and a short counted while is a scan."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxfuse
from loops.loop_checks import LANES, assert_fuses, assert_same, integers, loop_plans, normal

X, TRIPS = normal(LANES), integers(0, 5, LANES)


def while_counting(step, state, trips):
    body = lambda s: (s[0] + 1, step(*s[1]))
    return lax.while_loop(lambda s: s[0] < trips, body, (0, state))[1]


def dead(x, trips):
    """No kernel could compute the second carry."""
    return while_counting(
        lambda x, y: (jnp.sin(x), jnp.fft.fft(y) + x), (x, jnp.ones(4, "c8")), trips
    )[0]


def invariant(x, trips):
    return while_counting(lambda x, y: (jnp.sin(x + y), jnp.where(x > 0, y, y)), (x, x), trips)


def invariant_in_a_nest(x, trips):
    inner = lambda x, y: while_counting(lambda x, y: (jnp.sin(x + y), y), (x, y), trips)
    return while_counting(inner, (x, x), trips)


def alive_two_steps_later(x, trips):
    return while_counting(lambda x, y, z: (y, z, jnp.sin(z)), (x, x + 1, x + 2), trips)[0]


def swapped(x, trips):
    return while_counting(lambda x, y: (y, x), (x, -x), trips)


CARRIES = {dead: 2, invariant: 2, invariant_in_a_nest: 4, alive_two_steps_later: 4, swapped: 3}


@pytest.mark.parametrize("function", CARRIES)
def test_the_carries_that_remain(backend, launches, function):
    assert_fuses(launches, jax.vmap(function), X, TRIPS)
    (plan,) = loop_plans(launches)
    assert sum(len(loop.carries) for loop in plan.loops) == CARRIES[function]


@pytest.mark.parametrize("returned", [slice(1, 2), slice(2)])
def test_an_invariant_result_outlives_its_donated_input(returned):
    function = lambda x, trips: jax.vmap(invariant)(x, trips)[returned]
    results = jaxfuse.fuse(function, donate_argnums=0)(jnp.array(X), TRIPS)
    np.testing.assert_array_equal(results[-1], X)


# ---- Short counted loops ----


def stages(start, stop=4):
    def step(t, x):
        body = lambda s: (s[0] + 1, jnp.sin(s[1]) + s[0] % 8, s[2] + 1)
        stage, x, count = lax.while_loop(lambda s: s[0] < stop, body, (start(t), x, 0))
        return x + stage % 8 * count

    return lambda x: lax.fori_loop(0, 3, step, x)


def either(first, later):
    return lambda t: lax.select(t == 0, first, later)


LARGE = np.uint32(2**32 - 9)
STAGES = {  # a function, and whether its inner loop becomes a scan
    "two_starts": (stages(either(-1, 2)), True),
    "near_overflow": (stages(either(LARGE, LARGE + 1), LARGE + 4), True),
    "may_not_run": (stages(either(1, 5)), False),
    "any_start": (stages(lambda t: t), False),
}


@pytest.mark.parametrize("name", STAGES)
def test_a_start_that_is_chosen_among_constants(backend, launches, name):
    function, is_scan = STAGES[name]
    assert_same(jaxfuse.fuse(function), function, X)
    (plan,) = loop_plans(launches)
    assert all(loop.condition is None for loop in plan.loops) == is_scan
