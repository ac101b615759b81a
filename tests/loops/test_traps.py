"""A branch that calls the host stays out of the kernel. If a lane takes it, XLA runs the loop."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from equinox.internal import unvmap_any
from jax import lax

import jaxfuse
from loops.loop_checks import LANES, assert_same, loop_plans, reasons
from loops.trap_checks import ALL_BAD, ONE_BAD, SAFE, assert_check_fails, checked, repeated

pytestmark = pytest.mark.jax_facing


def trap(is_bad, x):
    """The host changes every lane."""
    on_host = lambda x: jax.pure_callback(lambda x: np.asarray(x) + 100, x, x)
    return lax.cond(jnp.any(is_bad), on_host, lambda x: x, x)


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


def on_the_path_of_an_inner_scan(x):
    def body(x):
        x, path = lax.scan(lambda x, _: (x + 1, x), x, length=12)
        return trap(path < 0, x)

    return repeated(body)(x)


def on_the_row_that_is_replaced(x):
    """Nothing else reads what the array starts as."""
    body = lambda i, rows: rows.at[i].set(trap(rows[i] < 0, x * i))
    return lax.fori_loop(0, 40, body, x + jnp.arange(40)[:, None])


def beside_a_large_shared_array(x):
    """Only the predicate feels it."""

    def body(state):
        i, left, x, log = state
        left = jnp.where(left > 0, left - 1 - trap(x < 0, x) // 50, left)
        return i + 1, left, x + 1, log.at[i].set(log[i - 1] + 1)

    start = 0, SAFE, x, jnp.zeros(600)
    return lax.while_loop(lambda state: jnp.any(state[1] > 0), body, start)[2:]


PLACES = {  # a function, and its kernels with loops
    "inner_loop": (repeated(repeated(step, 3)), 1),
    "branch": (in_a_branch, 1),
    "while": (in_a_while, 1),
    "predicate": (only_in_the_predicate, 2),
    "done_lane": (in_a_lane_that_is_done, 2),
    "inner_ys": (on_the_path_of_an_inner_scan, 1),
    "replaced_row": (on_the_row_that_is_replaced, 1),
    "shared_array": (beside_a_large_shared_array, 2),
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


def checked_on_each_step(x):
    body = lambda x: jnp.where(x != 0, checked(x) - 1, x)
    return lax.while_loop(lambda x: unvmap_any(x != 0), body, x)


def in_the_other_branch(x):
    def fail(_):
        raise ValueError("a negative number")

    on_host = lambda x: jax.pure_callback(fail, x, x)
    return lax.cond(jnp.any(x < 0), on_host, jax.vmap(until_zero), x)


def in_a_count_of_steps(x):
    """The predicate does not need the count, but nothing else would end the loop."""

    def body(state):
        left, count = state
        count = eqx.error_if(count + 1, count > 20, "a negative number")
        return jnp.where(left > 0, left - jnp.sign(x), left), count

    return lax.while_loop(lambda state: jnp.any(state[0] > 0), body, (jnp.abs(x), 0))


def beside_a_log_of_times(x):
    """With a negative number, time stands still and every lane fails."""
    dt, x = jnp.where(jnp.any(x < 0), 0, 0.125), x + x.min()

    def body(state):
        t, i, x, log = state
        return t + dt, i + 1, checked(x) + 1, log.at[i].set(log[i - 1] + dt)

    return lax.while_loop(lambda state: state[0] < 1, body, (0.0, 0, x, jnp.zeros(600)))[2:]


ERRORS = {  # a function, and its kernels with loops
    "before_an_endless_loop": (jax.vmap(repeated(lambda x: until_zero(checked(x)))), 1),
    "in_an_endless_loop": (jax.vmap(checked_on_each_step), 1),
    "beside_an_endless_loop": (repeated(in_the_other_branch), 1),
    "in_a_count_of_steps": (in_a_count_of_steps, 2),
    "beside_a_log_of_times": (beside_a_log_of_times, 1),
}


@pytest.mark.parametrize("name", ERRORS)
def test_an_error_is_raised(backend, launches, name):
    function, loops = ERRORS[name]
    fused = jax.jit(jaxfuse.fuse(function))
    assert_same(fused, function, SAFE)
    assert len(loop_plans(launches)) == loops
    assert_check_fails(fused, ONE_BAD)


@pytest.mark.parametrize("dtype", [np.int32, np.uint8, np.bool_])
def test_a_dtype_without_nan_is_spoiled_in_all_lanes(backend, launches, dtype):
    def one(steps, y, x):
        step = lambda i, y: eqx.error_if(~y, x + i < 0, "bad", on_error="nan")
        return lax.fori_loop(0, steps, step, y)

    function = jax.vmap(one)
    for x in (SAFE, ONE_BAD):
        assert_same(jaxfuse.fuse(function), function, SAFE + 1, SAFE.astype(dtype), x)
    assert loop_plans(launches)


@pytest.mark.parametrize("on_error", ["raise", "nan"])
def test_a_check_in_a_predicate_stays_with_xla(on_error):
    test = lambda y: eqx.error_if(y, y < 0, "bad", on_error=on_error) < 100
    function = jax.vmap(lambda y: lax.while_loop(test, lambda y: y + 7, y))
    x = (ONE_BAD if on_error == "nan" else SAFE).astype(np.float32)
    assert_same(jaxfuse.fuse(function), function, x)
    assert "no check in the predicate" in reasons(function, x)


def test_nans_spoil_all_lanes_as_under_jit(backend, launches):
    def one(x, is_bad):
        step = lambda s: (eqx.error_if(s[0] + 1, s[1], "bad", on_error="nan"), s[1] | s[1][-1])
        return repeated(step)((x, is_bad))[0]

    for axis, flags in ((None, np.arange(5) == 0), (0, np.arange(LANES * 5).reshape(-1, 5) == 77)):
        function = jax.vmap(one, (0, axis))
        assert_same(jaxfuse.fuse(function), function, np.ones((LANES, 5), np.float32), flags)
    assert len(loop_plans(launches)) == 2


def test_a_donated_argument_is_not_blamed_for_a_failed_check(backend, launches):
    fused = jaxfuse.fuse(repeated(lambda x: checked(x) + 1), donate_argnums=0)
    assert_check_fails(fused, jnp.asarray(ONE_BAD))
    assert loop_plans(launches)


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
