"""Which results take over which buffers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxfuse
from jaxfuse.frontend.lowering import regardless_of_profit
from planner.helpers import whole_numbers

pytestmark = pytest.mark.jax_facing


def aliases(launches, function, *args, donate=(0,)):
    """The shapes taken over in each kernel, once the results have been checked."""
    expected = jax.jit(function)(*args)
    got = jaxfuse.fuse(lambda *xs: function(*xs), donate_argnums=donate)(*map(jnp.array, args))
    jax.tree.map(np.testing.assert_array_equal, got, expected)
    return [[buffer.shape for buffer in kernel.in_place] for kernel in launches]


SQUARE = whole_numbers(12, 12)


@pytest.mark.parametrize(
    "function",
    [lambda x: x * x + 1, lambda x: x - x.max(-1, keepdims=True), lambda x: (x + 1, x.sum(-1))],
)
def test_a_donated_argument_is_updated_in_place(backend, launches, function):
    assert aliases(launches, function, SQUARE) == [[(12, 12)]]


def test_an_argument_that_is_not_donated_is_left_alone(launches):
    assert aliases(launches, lambda x: x + 1, SQUARE, donate=()) == [[]]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + x.T,
        lambda x: x + x[0],
        lambda x: x[::-1] * 2,
        lambda x: x + jnp.roll(x, 1, 1),
        lambda x: x + jnp.pad(x[:, 1:], ((0, 0), (0, 1))),
    ],
)
def test_never_with_a_read_of_another_thread_s_element(backend, launches, function):
    assert aliases(launches, function, SQUARE) == [[]]


def test_not_while_xla_may_still_read_the_buffer(launches):
    assert aliases(launches, lambda x: (x * x + 1, jnp.sort(x)), SQUARE) == [[]]


def test_not_when_another_plan_of_the_launch_reads_it(backend, launches):
    assert aliases(launches, lambda x: (x * 2, x[:3, :5] + 1), SQUARE) == [[]]


def test_a_dying_value_is_taken_over(launches):
    def f(x):
        return jnp.floor(jnp.exp(jnp.minimum(jnp.dot(x, x, precision="highest"), 0)))

    assert aliases(launches, f, SQUARE, donate=()) == [[(12, 12)]]


def test_the_carry_of_a_loop_that_xla_runs_is_taken_over(launches):
    def f(x):
        def step(_, state):
            return state[0] * 2 - x, jnp.sort(state[1], None).reshape(x.shape)

        return lax.fori_loop(0, 3, step, (x, x))

    with regardless_of_profit():
        assert aliases(launches, f, SQUARE, donate=()) == [[(12, 12)]]
