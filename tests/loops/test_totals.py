"""A sum over lanes that leaves its loop: nothing cancels, overflows or turns NaN that would not."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxfuse
from loops.loop_checks import assert_fuses, normal

LANES = 1500  # no thread could hold them, so a loop fuses only if its sums are sunk
ONES = np.ones(LANES, np.float32)


def total_of(term, x, weights, decay=0.9):
    """A scan that adds `term(h, weight)` to a total on every step."""

    def step(carry, weight):
        h, total = carry
        return (h * decay, total + term(h, weight)), None

    return lax.scan(step, (x, jnp.zeros_like(term(x, weights[0]))), weights)[0][1]


def weights(*first):
    return np.array([*first, *[1] * 20], np.float32)


def test_a_difference_of_sums_that_cancels_on_every_step(backend, launches):
    def drift(x):
        def step(carry, _):
            h, total = carry
            new = h + (jnp.arange(LANES) == 0)
            return (new, total + (jnp.sum(new) - jnp.sum(h))), None

        return lax.scan(step, (x, 0.0), length=600)[0][1]

    assert_fuses(launches, drift, 5001 * ONES, others=2)


def test_sums_over_different_lanes_that_cancel(backend, launches):
    def drift(x, y):
        def step(carry, _):
            a, b, total = carry
            return (a + (jnp.arange(LANES) == 0), b, total + (jnp.sum(a) - jnp.sum(b))), None

        return lax.scan(step, (x, y, 0.0), length=600)[0][2]

    assert_fuses(launches, drift, 5001 * ONES, np.full(3, 5001 * LANES // 3, np.float32), others=3)


CASES = {
    "a_tiny_factor": (lambda h, _: 1e-30 * jnp.mean(h), 1e35 * ONES, np.ones(4000, np.float32)),
    "a_huge_factor_of_a_sum_that_cancels": (
        lambda h, w: w * jnp.sum(h),
        np.resize(np.float32([2**30, -(2**30)]), LANES),
        weights(1e30),
    ),
    "signs_that_alternate": (lambda h, w: w * jnp.max(w) ** 2 * jnp.sum(h), ONES, weights(3, -3)),
    "an_infinite_factor_of_mixed_signs": (
        lambda h, w: w * jnp.sum(h),
        np.resize(np.float32([2, -1, 0]), LANES),
        weights(np.inf),
    ),
    "an_infinite_factor_of_zero": (lambda h, w: w * jnp.sum(h), 0 * ONES, weights(np.inf)),
    "infinities_of_both_signs": (lambda h, w: w * jnp.sum(h), ONES, weights(np.inf, -np.inf)),
    "one_infinite_factor_of_sums_of_both_signs": (
        lambda h, w: jnp.sum(h * w) * (w * w * jnp.inf),
        ONES,
        weights(-1),
    ),
    "a_mean_of_nothing": (lambda h, w: jnp.sum(h * w) / w, ONES, weights(1, 0)),
    "a_complex_total": (lambda h, w: (w * jnp.sum(h)).astype("complex64"), ONES, weights(3)),
    "a_divisor_of_zero": (
        lambda h, w: jnp.sum(h) / w,
        np.resize(np.float32([2, -1, 0]), LANES),
        weights(0),
    ),
    "a_nan_that_is_not_selected": (
        lambda h, w: jnp.where(w > 0, jnp.sum(h) / w, 0),
        ONES,
        weights(0, -1),
    ),
    "an_index_that_is_also_a_case": (
        lambda h, k: lax.select_n(k, k, jnp.sum((h * 9).astype(int))),
        normal(LANES),
        np.resize(np.int32([1, 0, 1]), 20),
    ),
    "a_chain_longer_than_the_stack": (
        lambda h, w: functools.reduce(
            lambda s, _: w * s, range(1100), jnp.sum((h * 9).astype(int))
        ),
        normal(LANES),
        np.resize(np.int32([1, -1]), 20),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_what_is_added_to_a_total(backend, launches, name):
    term, x, factors = CASES[name]
    assert_fuses(launches, functools.partial(total_of, term, decay=1.0), x, factors, others=3)


def test_a_total_that_an_inner_loop_adds_to_as_well(backend, launches):
    def function(x):
        def step(carry, _):
            h, total = carry
            return (h / 2, lax.fori_loop(0, 3, lambda i, t: t + i, total) + h.sum()), None

        return lax.scan(step, (x, 0.0), length=20)[0][1]

    assert_fuses(launches, function, normal(200))


def test_a_sum_that_is_quantized_stays_in_its_step(backend, launches):
    term = lambda h, _: h.sum().astype(jnp.float8_e5m2).astype(jnp.float32)
    assert_fuses(launches, functools.partial(total_of, term), normal(200), weights())


def test_a_float64_factor_that_makes_terms_overflow_but_not_their_sum(backend, launches):
    x, divisors = np.resize([1e200, -1e200], LANES), np.full(20, 1e-200)
    with jax.enable_x64():
        function = functools.partial(total_of, lambda h, d: jnp.sum(h) / d, decay=1.0)
        assert jaxfuse.fuse(function)(x, divisors) == 0
    assert launches[0].plans[0].loops


@pytest.mark.parametrize(
    ("term", "rechecks"), [(lambda h, w: w * h.sum(), 1), (lambda h, w: (w * h).mean(), 0)]
)
@pytest.mark.usefixtures("no_teams")
def test_only_a_factor_outside_its_sum_needs_a_recheck(term, rechecks):
    report = jaxfuse.explain(functools.partial(total_of, term), ONES, weights())
    assert sum("not finite" in left.reason for left in report.left_to_xla) == rechecks
    assert "scan" in report.kernels[0].ops


def test_an_inner_total_that_is_returned_through_a_function(backend, launches):
    def function(x, factors):
        inner = functools.partial(total_of, lambda h, w: w * jnp.sum(h))
        return lax.scan(lambda h, _: (-h, jnp.tanh(inner(h, factors))), x, length=3)[1]

    x = np.resize(np.float32([2, -1, 0]), 200)
    assert_fuses(launches, function, x, weights(np.inf), others=2)


def test_a_float64_total_of_means(backend, launches):
    with jax.enable_x64():
        function = functools.partial(total_of, lambda h, _: jnp.mean(h))
        assert_fuses(launches, function, np.linspace(0, 1, LANES), np.ones(20), others=2)


@pytest.mark.usefixtures("no_teams")
def test_float64_sums_over_different_lanes_stay_in_their_step(launches):
    """No wider type could keep their difference exact."""

    def drift(x, y):
        step = lambda c, _: ((c[0] * 1.5, c[1] * 1.5, c[2] + (c[0].sum() - c[1].sum())), None)
        return lax.scan(step, (x, y, 0.0), length=20)[0][2]

    with jax.enable_x64():
        assert_fuses(launches, drift, np.ones(LANES), np.full(750, 2.0), loops=0, others=4)
