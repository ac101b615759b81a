"""Loops that run while any lane is active: when a thread may leave alone, and when it may not."""

import equinox as eqx
import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxfuse
from loops.loop_checks import (
    LANES,
    STEPS,
    assert_fuses,
    assert_same,
    integers,
    loop_plans,
    reasons,
    uniform,
)

pytestmark = pytest.mark.jax_facing

X, TRIPS = uniform(0.5, 90, LANES), integers(0, 9, LANES)
SQUARE = uniform(0.5, 90, 40, 40)
SPECIAL = np.resize(np.float32([np.nan, -np.inf, -0.0, 3, 1]), LANES)


def way_of(launches, function, *args):
    """How the loop ran, once its results have proved right."""
    assert_same(jaxfuse.fuse(function), function, *args)
    match [plan.diverges or plan.overruns for plan in loop_plans(launches)]:
        case [True]:
            return "alone"
        case [True, False]:
            return "finished by XLA" if "last steps" in reasons(function, *args) else "lockstep"
    return "another way"


def counted(is_active, step, x, poll=jnp.any):
    """The number of steps, and `x` after them. Both functions take the two."""
    test = lambda state: poll(is_active(*state))
    return lax.while_loop(test, lambda state: (state[0] + 1, step(*state)), (0, x))


def masked(is_active, x, poll=jnp.any):
    return counted(is_active, lambda i, x: jnp.where(is_active(i, x), x / 2, x), x, poll)


def is_large(_, x):
    return x > 1


def with_a_flag(x):
    def step(state):
        done, x = state
        return done | (x < 2), jnp.where(done, x, x / 2)

    return lax.while_loop(lambda state: ~jnp.all(state[0]), step, (x < 1, x))[1]


def partly_masked(x):
    step = lambda _, xs: (jnp.where(xs[0] > 1, xs[0] / 2, xs[0]), xs[1] + 1)
    return counted(lambda _, xs: xs[0] > 1, step, (x, x))[1]


def with_a_key(x):
    def step(_, state):
        key, drawn = jax.random.split(state[0])
        return key, jnp.where(state[1] > 1, state[1] * jax.random.uniform(drawn), state[1])

    return counted(lambda _, state: state[1] > 1, step, (jax.random.PRNGKey(0), x))[1]


def in_a_scan(x):
    return lax.scan(lambda x, _: (masked(is_large, x)[1] * 9,) * 2, x, length=3)


def flickering(trips):
    is_active = lambda i, trips: ((trips + i) % 9 == 0) & (i < 7)
    return counted(is_active, lambda _, trips: trips, trips)[0]


def by_equinox(kind):
    def solve(x):
        step = lambda s: (s[0] + 1, s[1] / 2, s[2].at[s[0]].set(s[1]))
        options = {"kind": kind, "max_steps": 5, "buffers": lambda s: s[2]}
        return eqxi.while_loop(lambda s: s[1] > 1, step, (0, x, jnp.zeros(20)), **options)

    return solve


WAYS = {
    "masked": ("alone", lambda x: masked(is_large, x)[1], X),
    "flag": ("alone", with_a_flag, X),
    "ragged": ("alone", lambda x, n: masked(lambda i, _: i < n, x)[1], X, TRIPS),
    "two_axes": ("alone", lambda x: masked(is_large, x)[1], SQUARE),
    "inner": ("alone", in_a_scan, X),
    "shared_count": ("lockstep", lambda x: masked(is_large, x), X),
    "shared_key": ("lockstep", with_a_key, X),
    "partly_masked": ("lockstep", partly_masked, X),
    "unmasked": ("finished by XLA", lambda x: counted(is_large, lambda _, x: x / 2, x)[1], X),
    "active_again": ("finished by XLA", flickering, TRIPS),
    "equinox_twice": ("alone", jax.vmap(jax.vmap(by_equinox("checkpointed"))), SQUARE[:9]),
    "vote_and_count": ("lockstep", jax.vmap(lambda x: masked(is_large, x, eqxi.unvmap_any)), X),
}


@pytest.mark.parametrize("name", WAYS)
def test_the_way_and_the_results(backend, launches, name):
    way, function, *args = WAYS[name]
    assert way_of(launches, function, *args) == way


def test_a_vmap_around_fuse_counts_too(backend, launches):
    solve = by_equinox("lax")
    assert_same(jax.vmap(jaxfuse.fuse(solve)), jax.vmap(solve), X)
    assert [plan.diverges or plan.overruns for plan in loop_plans(launches)] == [True]


def test_a_thread_with_several_lanes_goes_on_while_any_is_active(backend, launches, monkeypatch):
    monkeypatch.setattr("jaxfuse.launch.loops._width", lambda *_: 2)

    def function(x):
        body = lambda x: jnp.where(x > 1, x - 3, x)
        return lax.while_loop(lambda x: jnp.any(x > 1), body, x)

    assert_same(jaxfuse.fuse(function), function, integers(0, 90, 58))
    assert [plan.overruns for plan in loop_plans(launches)] == [True]


def one_problem(x):
    return counted(is_large, lambda _, x: x / 2, x, eqxi.unvmap_any)[1]


@pytest.mark.parametrize(
    "around",
    [
        lambda fuse: lambda x: fuse(one_problem)(x[0]),
        lambda fuse: fuse(jax.vmap(jax.jit(one_problem))),
        lambda fuse: jax.vmap(fuse(lambda x: lax.map(one_problem, jnp.stack([x, x * 4])))),
        lambda fuse: lambda x: fuse(jax.vmap(lambda a: a * one_problem(x[0])))(x),
    ],
    ids=["no_vmap", "vmap_inside", "vmap_outside", "vmap_of_another_array"],
)
def test_a_vote_over_the_vector_of_one_problem_counts_all_elements(launches, around):
    x = SQUARE[:3] * np.float32(2.0 ** -np.arange(40))
    assert_same(around(jaxfuse.fuse), around(lambda f: f), x)
    assert loop_plans(launches)


def spoiled_by_a_check(x, weights):
    checked = lambda w: eqx.error_if(w, w < 1, "a small weight", on_error="nan")
    return lax.scan(lambda x, w: (x + checked(w).sum(), None), x, weights)[0]


def polled_by_limits(x, weights):
    is_active = lambda i, _: i < weights[0]
    step = lambda i, x: jnp.where(jnp.any(is_active(i, x)), x + 1, x)
    return counted(is_active, step, x, eqxi.unvmap_any)[1]


@pytest.mark.parametrize("solve", [spoiled_by_a_check, polled_by_limits])
def test_a_vote_over_as_many_shared_weights_as_lanes_counts_them_all(backend, launches, solve):
    function, weights = jax.vmap(solve, (0, None)), SQUARE[:20].copy()
    weights[3, 5] = 0
    assert_same(jaxfuse.fuse(function), function, X[:40], weights)
    assert loop_plans(launches)


def with_shared_weights(x, weights):
    def step(state, _):
        x, w = state
        return (eqx.error_if(x + w, w < 0, "a negative weight", on_error="nan"), w - 1), None

    return lax.scan(step, (x, weights), length=STEPS)[0][0]


def spoiled_alone(x, weights):
    return x * with_shared_weights(weights, weights)


def polled_alone(x, weights):
    """Its select is no mask."""
    return (
        x * counted(is_large, lambda _, w: jnp.where(w > 0, w / 2, w), weights, eqxi.unvmap_any)[1]
    )


@pytest.mark.parametrize("solve", [with_shared_weights, spoiled_alone, polled_alone])
def test_a_vote_over_state_that_no_vmap_has_batched_counts_it_all(backend, launches, solve):
    function, weights = jax.vmap(solve, (0, None)), np.float32([3, 20, 40, 80, 160])
    assert_same(jaxfuse.fuse(function), function, SQUARE[:, :5], weights)
    assert loop_plans(launches)


def test_the_lanes_of_a_vote_need_not_come_first(launches):
    def solve(x, trips):
        return counted(lambda i, _: i < trips, lambda _, x: x / 2, x, eqxi.unvmap_any)[1]

    function = jax.vmap(solve, in_axes=1)
    assert way_of(launches, function, SQUARE[:, :3], np.resize(TRIPS, (40, 3))) == "lockstep"


# ---- Where a proof could go wrong ----


def test_a_falling_value_stays_done_also_if_it_is_a_nan_or_infinite(backend, launches):
    def function(x):
        step = lambda _, s: (s[0] + -1.0, jnp.where(s[0] > 0, s[1] + 1, s[1]))
        return counted(lambda _, s: s[0] > 0, step, (x, TRIPS))[1][1]

    assert way_of(launches, function, SPECIAL) == "alone"


def test_a_rising_value_that_turns_into_a_nan_wakes_a_lane(backend, launches):
    def function(x, by):
        test = lambda s: ~jnp.all(s[1] >= 2) & (s[0] < 5)
        step = lambda s: (s[0] + 1, s[1] + jnp.abs(by), jnp.where(s[1] >= 2, s[2], s[2] + 1))
        return lax.while_loop(test, step, (0, x, TRIPS))[2]

    assert way_of(launches, function, X, SPECIAL) == "finished by XLA"


def test_a_counter_that_wraps_around_wakes_a_lane(backend, launches):
    def function(x, bounds):
        is_active = lambda s: (s[0] < bounds) | (s[1] > 1)

        def step(s):
            return s[0] + 1, jnp.where(s[1] > 1, s[1] / 2, s[1]), s[2] + is_active(s)

        return lax.while_loop(lambda s: is_active(s).any(), step, (np.int8(125), x, TRIPS))[2]

    bounds = np.full(LANES, -126, np.int8)
    assert way_of(launches, function, X, bounds) == "finished by XLA"


def test_ragged_rows_are_not_mistaken_for_as_many_columns(launches):
    def function(x, trips):
        step = lambda i, x: jnp.where(i < trips[:, None], jnp.roll(x, 1, 0), x)
        return counted(lambda i, _: i < trips, step, x)[1]

    assert_fuses(launches, function, SQUARE[:9, :9], TRIPS[:9])


def test_a_mask_along_other_lanes_than_the_flags_proves_nothing(launches):
    def function(x, level, bounds):
        def step(state):
            time, level, x = state
            return time + -1.0, level + -1.0, jnp.where(time > bounds[:, None], x + level, x)

        test = lambda state: jnp.any((state[0] > bounds) | (state[1] > 0))
        return lax.while_loop(test, step, (9.0, level, x))[2]

    level, bounds = np.float32(TRIPS[:18]).reshape(2, 9)
    assert way_of(launches, function, SQUARE[:9, :9], level, bounds) == "lockstep"
