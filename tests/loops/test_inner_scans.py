"""An inner scan hands on its `ys` step by step, unless what becomes of them must wait for it."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from loops.loop_checks import LANES, assert_fuses, normal


def decay(h, xs, rate=0.5):
    return lax.scan(lambda h, x: (h * rate + x, h), h, xs)


def needs_a_later_loop_over_its_end(xs):
    def one(x):
        last, ys = decay(x[0], x)
        return ys, lax.fori_loop(0, 3, lambda _, k: jnp.sin(k), last)

    ys, ends = lax.map(one, xs)
    return ys - ends[:, None]


def each_needs_the_others_end(xs):
    def step(h, x):
        (first, ys), (second, zs) = decay(h, x), decay(h, x, 0.3)
        return (first + second) / 2, (ys * second, zs * first)

    return lax.scan(step, xs[0, 0], xs)[1]


def needs_its_end_two_loops_further_out(xs):
    def middle(h, x):
        last, ys = decay(h, x)
        return last, (ys, last)

    def step(h, x):
        h, (ys, ends) = lax.scan(middle, h, jnp.stack([x, -x]))
        return h, ys * ends[:, None]

    return lax.scan(step, xs[0, 0], xs)[1]


@pytest.mark.parametrize(
    "function",
    [
        needs_a_later_loop_over_its_end,
        each_needs_the_others_end,
        needs_its_end_two_loops_further_out,
    ],
)
def test_results_that_must_wait(backend, launches, function):
    assert_fuses(launches, function, normal(5, 7, LANES), others=1)


def test_a_while_loop_that_uses_the_results_of_a_short_scan(backend, launches):
    def function(steps, h, xs):
        return lax.fori_loop(0, steps, lambda _, h: decay(h, xs)[1].sum(0), h)

    assert_fuses(launches, function, np.int32(3), normal(3), normal(2))
