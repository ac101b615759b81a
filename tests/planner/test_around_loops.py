"""Chains that join the kernel of a loop, and those that must not."""

import jax.numpy as jnp
import pytest
from jax import lax

from planner.helpers import assert_as_in_jax, whole_numbers


def running_sum(xs):
    return lax.scan(lambda total, x: (total + x,) * 2, jnp.ones(xs.shape[1:]), xs)


def test_a_scan_of_one_step_is_plain_code(backend, launches):
    assert_as_in_jax(running_sum, whole_numbers(1, 5))
    assert [plan.loops for kernel in launches for plan in kernel.plans] == [()]


def test_a_chain_on_the_stacked_results_joins_the_loop(backend, launches):
    assert_as_in_jax(lambda xs: running_sum(xs)[1] * 2 - xs, whole_numbers(4, 5))
    assert len(launches) == 1


@pytest.mark.parametrize("steps", [1, 4])
def test_no_step_uses_the_final_state(backend, launches, steps):
    def f(xs):
        last, every = running_sum(xs)
        return every - last

    assert_as_in_jax(f, whole_numbers(steps, 5))
    assert launches


def test_nor_does_a_step_whose_result_never_changes(backend, launches):
    def f(x):
        last, same = lax.scan(lambda total, _: (total * 2, x + 1), x, length=3)
        return same, same * last

    assert_as_in_jax(f, whole_numbers(5))
    assert launches
