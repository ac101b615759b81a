"""A branch that calls the host stays out of the kernel. If a lane takes it, XLA runs the loop."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxfuse
from loops.loop_checks import LANES, assert_same, integers, loop_plans, reasons

pytestmark = pytest.mark.jax_facing

SAFE = integers(0, 9, LANES)
ONE_BAD, ALL_BAD = np.where(np.arange(LANES) == 77, -9, SAFE), SAFE - 20


def trap(is_bad, x):
    """The host changes every lane."""
    on_host = lambda x: jax.pure_callback(lambda x: np.asarray(x) + 100, x, x)
    return lax.cond(jnp.any(is_bad), on_host, lambda x: x, x)


def repeated(step, steps=4):
    return lambda x: lax.fori_loop(0, steps, lambda _, x: step(x), x)


def step(x):
    return trap(x < 0, x + 1)


def in_a_branch(x):
    """The other lanes' negative values are never tested."""
    body = lambda i, x: lax.cond(i == 2, step, lambda x: x + 3, x)
    return lax.fori_loop(0, 4, body, x)


def in_a_while(x):
    return lax.while_loop(lambda s: s[0] < SAFE[0] + 2, lambda s: (s[0] + 1, step(s[1])), (0, x))


def only_in_the_predicate(x):
    """The count is all that it returns."""

    def body(state):
        i, left, x = state
        return i + 1, jnp.where(left > 0, left - 1 - trap(x < 0, x) // 50, left), x + 1

    return lax.while_loop(lambda state: jnp.any(state[1] > 0), body, (0, SAFE, x))[0]


def in_a_lane_that_is_done(x):
    trips = np.where(np.arange(LANES) == 77, 0, SAFE)
    body = lambda s: (s[0] + 1, jnp.where(s[0] < trips, step(s[1]), s[1]))
    return lax.while_loop(lambda s: jnp.any(s[0] < trips), body, (0, x))[1]


PLACES = {  # a function, and its kernels with loops
    "inner_loop": (repeated(repeated(step, 3)), 1),
    "branch": (in_a_branch, 1),
    "while": (in_a_while, 1),
    "predicate": (only_in_the_predicate, 2),
    "done_lane": (in_a_lane_that_is_done, 2),
}


@pytest.mark.parametrize("name", PLACES)
def test_taken_in_no_lane_in_one_and_in_all(backend, launches, name):
    function, loops = PLACES[name]
    fused = jaxfuse.fuse(function)
    for x in (SAFE, ONE_BAD, ALL_BAD):
        assert_same(fused, function, x)
    assert len(loop_plans(launches)) == loops
    assert "a branch with a callback" in reasons(function, SAFE)


def test_in_a_map(backend, launches):
    function = lambda xs: lax.map(step, xs)
    fused = jaxfuse.fuse(function)
    for last in (SAFE, ONE_BAD):
        assert_same(fused, function, np.stack([SAFE, SAFE + 1, last]))
    assert len(launches) >= 1
    assert "a branch with a callback" in reasons(function, np.stack([SAFE] * 3))


def test_a_test_of_all_pairs_of_lanes(launches):
    def function(x, y):
        return repeated(lambda s: (trap(s[0][:, None] == s[1], s[0]), s[1] + 1))((x, y))

    x = np.arange(20, dtype=np.int32) * 10
    assert_same(jaxfuse.fuse(function), function, x, np.where(x == 30, 118, x + 1))
    assert loop_plans(launches)


def test_the_host_is_not_called_unless_a_lane_traps(backend):
    calls = []

    def counted_step(x):
        on_host = lambda x: jax.pure_callback(lambda x: calls.append(1) or x, x, x)
        return lax.cond(jnp.any(x < 0), on_host, lambda x: x, x + 1)

    fused = jaxfuse.fuse(repeated(counted_step))
    np.testing.assert_array_equal(fused(SAFE), SAFE + 4)
    assert not calls
    np.testing.assert_array_equal(fused(ONE_BAD), ONE_BAD + 4)
    assert len(calls) == 4


# ---- Errors ----


def until_zero(x):
    """It would take 2**32 steps from a negative number."""
    return lax.while_loop(lambda x: x != 0, lambda x: x - 1, x) + x


def checked(x):
    return eqx.error_if(x, x < 0, "a negative number")


def checked_on_each_step(x):
    body = lambda x: jnp.where(x != 0, checked(x) - 1, x)
    return lax.while_loop(lambda x: eqx.internal.unvmap_any(x != 0), body, x)


def in_the_other_branch(x):
    def fail(_):
        raise ValueError("a negative number")

    on_host = lambda x: jax.pure_callback(fail, x, x)
    return lax.cond(jnp.any(x < 0), on_host, jax.vmap(until_zero), x)


ERRORS = {
    "before_an_endless_loop": jax.vmap(repeated(lambda x: until_zero(checked(x)))),
    "in_an_endless_loop": jax.vmap(checked_on_each_step),
    "beside_an_endless_loop": repeated(in_the_other_branch),
}


@pytest.mark.parametrize("name", ERRORS)
def test_an_error_is_raised(backend, launches, name):
    fused = jax.jit(jaxfuse.fuse(ERRORS[name]))
    assert_same(fused, ERRORS[name], SAFE)
    assert len(loop_plans(launches)) == 1
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="a negative number"):
        jax.block_until_ready(fused(ONE_BAD))


def test_xla_does_not_finish_a_loop_that_has_trapped():
    """From the state that a kernel has left, it would never end."""

    def function(x):
        return lax.while_loop(lambda x: jnp.any(x % 100 != 50), lambda x: rescued(x), x)

    def rescued(x):
        on_host = lambda x: jax.pure_callback(lambda x: np.full_like(x, 50), x, x)
        return lax.cond(jnp.any(x == -9), on_host, lambda x: x + 100, x)

    x = ONE_BAD[70:80]
    assert_same(jaxfuse.fuse(function), function, x)
    assert "last steps" not in reasons(function, x)


def test_a_branch_with_effects_is_no_trap(launches):
    seen = []

    def noisy(x):
        jax.debug.callback(lambda: seen.append(1))
        return x

    def effectful_step(x):
        on_host = lambda x: jax.pure_callback(lambda x: x, x, x)
        return lax.cond(jnp.any(x < 0), on_host, noisy, x + 1)

    np.testing.assert_array_equal(jaxfuse.fuse(repeated(effectful_step))(SAFE), SAFE + 4)
    jax.effects_barrier()
    assert len(seen) == 4
    assert not loop_plans(launches)
