"""Reads and writes of a carried array keep their order, whatever is unrolled or loaded ahead."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from loops.loop_checks import assert_fuses, normal

SIZE = 48


def overwritten_by_the_next_step(i, y):
    return y.at[i].set(1.0 * i).at[i + 1].set(-1.0)


def overwritten_from_behind(i, y):
    return y.at[SIZE - 1 - i].set(1.0 * i).at[SIZE - 3 - i].set(-1.0)


def read_by_later_steps(i, y):
    return y.at[i + 2].set(y[i] - y[i + 1] / 2)


def read_before_a_later_step_writes(i, y):
    return y.at[i].set(y[i + 1] + y[i + 3])


def read_between_two_writes(i, y):
    first = y.at[i].set(7.0)
    return first.at[i + 1].set(first[i] + y[i] + y[i + 1])


def overlapping_windows(i, y):
    return lax.dynamic_update_slice(y, lax.dynamic_slice(y, [i + 1], [3])[::-1] + i, [i])


def strides_that_meet(i, y):
    return y.at[2 * i].set(y[i] + 1).at[SIZE - 1 - i].add(1.0)


def written_in_a_branch(i, y):
    return lax.cond(i % 3 == 0, lambda: y.at[i + 1].set(y[i]), lambda: y.at[i].add(y[i + 2]))


def written_by_an_inner_loop(i, y):
    before = y[i + 2]
    y = lax.fori_loop(0, 17, lambda k, y: y.at[i + k + 1].add(y[i + k] / 4), y)
    return y.at[i].set(before)


STEPS = [
    overwritten_by_the_next_step,
    overwritten_from_behind,
    read_by_later_steps,
    read_before_a_later_step_writes,
    read_between_two_writes,
    overlapping_windows,
    strides_that_meet,
    written_in_a_branch,
    written_by_an_inner_loop,
]


@pytest.mark.parametrize("step", STEPS)
def test_steps_that_touch_the_same_elements(backend, launches, step):
    assert_fuses(launches, lambda y: lax.fori_loop(0, 21, step, y), normal(SIZE))


@pytest.mark.parametrize("step", STEPS[:5])
def test_the_same_backwards_in_each_of_many_lanes(backend, launches, step):
    def function(y):
        return lax.scan(lambda y, i: (step(i, y), y[i]), y, jnp.arange(21), reverse=True)

    assert_fuses(launches, jax.vmap(function), normal(40, SIZE))


def test_a_while_loop_that_reads_what_it_wrote(backend, launches):
    def function(y, steps):
        return lax.fori_loop(0, steps, read_by_later_steps, y)

    assert_fuses(launches, function, normal(SIZE), np.int32(30))
