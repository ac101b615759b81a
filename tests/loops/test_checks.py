"""A thread tests only its own flags of a check if that loses no error, and else all of them."""

from functools import partial
from types import SimpleNamespace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from equinox.internal import unvmap_any, unvmap_max
from jax import lax

import jaxfuse
from common import array
from jaxfuse import compat
from jaxfuse.planner.rewrite import recheck
from loops.loop_checks import assert_same, integers, loop_plans, loops_left
from loops.trap_checks import ONE_BAD, SAFE, assert_check_fails, checked, repeated

pytestmark = pytest.mark.jax_facing


def constant_weights(steps, weights):
    return lax.fori_loop(0, steps, lambda i, total: total + checked(weights)[i], 0)


def carried_weights(steps, weights):
    def step(state, _):
        total, weights = state
        return (total + constant_weights(steps, weights), weights * 2), None

    return lax.scan(step, (0, weights), length=3)[0][0]


def weights_that_end_the_loop(x, weights):
    body = lambda s: (s[0] + 1 + checked(weights)[0], s[1] + 1)
    return lax.while_loop(lambda s: s[0] < 5, body, (0, x))[1]


def weights_with_flags_that_stick(steps, weights):
    def step(_, state):
        y, w, is_bad = state
        return eqx.error_if(y + 1, is_bad, "a negative number"), w + 1, is_bad | (w < 0)

    thrice = lambda _, y: lax.fori_loop(0, 3, step, (y, weights, jnp.zeros(weights.shape, bool)))[0]
    return lax.fori_loop(0, steps, thrice, steps)


@pytest.mark.parametrize(
    "one",
    [constant_weights, carried_weights, weights_that_end_the_loop, weights_with_flags_that_stick],
)
def test_every_lane_checks_all_of_as_many_shared_weights(backend, launches, one):
    """The first weight is the bad one, and the first lane takes no step."""
    function, counting = jax.vmap(one, (0, None)), np.arange(32, dtype=np.int32)
    fused = jax.jit(jaxfuse.fuse(function))
    assert_same(fused, function, counting, counting)
    assert loop_plans(launches)
    assert_check_fails(fused, counting, counting - 1)


def all_check_all(on_error):
    """Its jaxpr is that of each lane checking itself."""

    def function(steps, x):
        def one(steps, own, x):
            body = lambda _, y: eqx.error_if(y + 1, x < 0, "a negative number", on_error=on_error)
            return lax.fori_loop(0, steps, body, own)

        return repeated(lambda x: jax.vmap(one, (0, 0, None))(steps, x, x))(x)

    return function


def test_a_lane_that_takes_no_step_is_still_checked_for_the_others(backend, launches):
    steps, x = np.arange(32, dtype=np.int32), np.arange(32, dtype=np.float32)
    spoiled, fused = all_check_all("nan"), jax.jit(jaxfuse.fuse(all_check_all("raise")))
    assert_same(fused, spoiled, steps, x)
    assert_same(jaxfuse.fuse(spoiled), spoiled, steps, x - 1)
    assert len(loop_plans(launches)) == 2
    assert_check_fails(fused, steps, x - 1)


def same(y):
    return y


def counted(steps, y):
    return lax.fori_loop(0, steps, lambda _, y: y + 1, y)


def with_an_inner_counter(steps, own, check):
    return lax.fori_loop(0, steps, lambda _, y: lax.fori_loop(0, 3, check, y), own)


def with_a_shared_counter(steps, own, check):
    body = lambda s: (s[0] + 1, jnp.where(s[0] < steps, check(*s), s[1]))
    return lax.while_loop(lambda s: unvmap_any(s[0] < steps), body, (0, own))[1]


def in_a_branch_on_a_counter(steps, own, check):
    return with_an_inner_counter(
        steps, own, lambda k, y: lax.cond(k == 1, partial(check, 0), same, y)
    )


def in_a_branch_on_a_vote(steps, own, check):
    y = counted(steps, own)
    return lax.cond(unvmap_any(y > 6), partial(check, 0), lambda y: y + 1, y)


def in_a_while_in_a_branch(steps, own, check):
    body = lambda s: (s[0] + 1, check(*s))
    branch = lambda _, y: lax.while_loop(lambda s: s[0] < 2, body, (0.5, y))[1]
    return in_a_branch_on_a_vote(steps, own, branch)


def after_a_while_in_a_branch(steps, own, check):
    branch = lambda _, y: check(lax.while_loop(lambda k: k > 1, lambda k: k / 32, 1000.0), y)
    return in_a_branch_on_a_vote(steps, own, branch)


def in_a_branch_that_only_flags_read(steps, own, check):
    y = lax.cond(unvmap_any(own > 6), partial(check, 0), same, own)
    return eqx.error_if(own + steps, y > 1000, "too large")


def in_a_loop_as_long_as_a_vote(steps, own, check):
    y = counted(steps, own)
    longest = unvmap_max(jnp.where(y < 1000, steps, 0))
    return lax.fori_loop(0, longest, lambda k, y: jnp.where(k < steps, check(k, y), y), y)


def with_a_vote_in_its_flags(steps, own, check):
    return check(jnp.where(unvmap_any(own > 6), 0, 1000), own + steps)


PASSED_BY = [
    with_an_inner_counter,
    with_a_shared_counter,
    in_a_branch_on_a_counter,
    in_a_branch_on_a_vote,
    in_a_while_in_a_branch,
    after_a_while_in_a_branch,
    in_a_branch_that_only_flags_read,
    in_a_loop_as_long_as_a_vote,
    with_a_vote_in_its_flags,
]


def checking_all(one):
    def function(steps, x):
        def step(x):
            check = lambda k, y: eqx.error_if(y + 1, x + k < 0, "a negative number")
            return jax.vmap(partial(one, check=check))(steps, x)

        return repeated(step)(x)

    return function


@pytest.mark.parametrize("one", PASSED_BY)
def test_a_check_of_all_finds_the_flag_of_a_lane_that_passes_it_by(backend, launches, one):
    function = checking_all(one)
    fused, counting = jax.jit(jaxfuse.fuse(function)), np.arange(8, dtype=np.int32)
    assert_same(fused, function, counting, counting)
    assert loop_plans(launches)
    assert_check_fails(fused, counting, np.where(counting, counting, -99))


@pytest.mark.parametrize("one", [with_an_inner_counter, with_a_shared_counter])
def test_a_flag_that_only_the_first_count_sets_is_checked_for_all(backend, one):
    function, counting = checking_all(one), np.arange(32, dtype=np.int32)
    fused = jax.jit(jaxfuse.fuse(function))
    assert_same(fused, function, counting, counting)
    assert_check_fails(fused, counting, counting - 1)


def test_a_mask_that_a_scan_carries_does_not_make_a_check_of_all_a_lanes_own(backend, launches):
    def function(steps, x):
        def step(state):
            x = jnp.where(state[1], state[0] + 1, state[0])
            check = lambda k, y: eqx.error_if(y + 1, x + k < 0, "a negative number")
            on_a_vote = lambda k, y: lax.cond(unvmap_any(y > 6), partial(check, k), same, y)
            return jax.vmap(partial(with_a_shared_counter, check=on_a_vote))(steps, x), x > 3

        return repeated(step)((x, x > 3))

    fused, counting = jax.jit(jaxfuse.fuse(function)), np.arange(8, dtype=np.int32)
    assert_same(fused, function, counting, counting)
    assert loop_plans(launches)
    assert_check_fails(fused, counting, np.where(counting, counting, -99))


def test_a_check_beside_an_inner_while_reads_only_its_own_lane():
    def step(state, u):
        halved = lax.while_loop(lambda x: x > 1, lambda x: x / 2, state[0] + checked(u))
        return (halved, checked(state[1]) * 2), None

    function = jax.vmap(lambda x, us: lax.scan(step, (x, x), us)[0])
    assert not loops_left(jaxfuse.explain(function, array(1 << 20), array(1 << 20, 50)))


def test_a_check_in_a_branch_that_all_lanes_take_reads_only_its_own_lane():
    def one(steps, x):
        branch = lambda x: checked(counted(steps, x))
        return lax.fori_loop(0, 9, lambda k, x: lax.cond(k % 2 == 0, branch, same, x), x)

    assert not loops_left(jaxfuse.explain(jax.vmap(one), integers(0, 9, 4096), array(4096)))


@pytest.mark.parametrize("one", [in_a_branch_on_a_counter, in_a_branch_on_a_vote])
def test_a_check_of_outer_state_that_all_threads_can_make_reads_only_its_own_lane(
    backend, launches, one
):
    def lane(steps, x):
        check = lambda x: lambda k, y: eqx.error_if(y + 1, x < 0, "a negative number")
        return repeated(lambda x: one(steps, x, check(x)))(x)

    function = jax.vmap(lane)
    assert not loops_left(jaxfuse.explain(function, integers(0, 9, 4096), integers(0, 9, 4096)))
    fused = jax.jit(jaxfuse.fuse(function))
    assert_same(fused, function, SAFE, SAFE)
    assert loop_plans(launches)
    assert_check_fails(fused, SAFE, ONE_BAD)


def test_a_failed_check_in_a_branch_that_no_lane_takes_raises_nothing(backend, launches):
    def one(steps, x):
        step = lambda x: lax.cond(unvmap_any(x > 1000), checked, same, x) + counted(steps, 0)
        return repeated(step)(x)

    function = jax.vmap(one)
    assert_same(jaxfuse.fuse(function), function, SAFE, ONE_BAD)
    assert loop_plans(launches)


def test_a_branch_that_all_lanes_skip_alike_raises_no_false_alarm(backend, launches, monkeypatch):
    zeros = lambda eqn, operands: [*map(jnp.zeros_like, compat.rebind(eqn, operands))]
    monkeypatch.setattr(recheck, "compat", SimpleNamespace(rebind=zeros))  # so that a rerun shows

    def one(steps, x):
        def step(t, x):
            check = lambda _, y: eqx.error_if(y + 1, x + t < 1, "too early")
            return lax.cond(t > 0, partial(in_a_branch_on_a_vote, steps, check=check), same, x)

        return lax.fori_loop(0, 4, step, x)

    function = jax.vmap(one)
    assert_same(jaxfuse.fuse(function), function, SAFE, SAFE)
    assert loop_plans(launches)


def test_the_state_of_a_loop_as_long_as_a_vote_is_the_lanes_own():
    def one(steps, x):
        check = lambda _, y: checked(y + 1)
        return repeated(lambda x: in_a_loop_as_long_as_a_vote(steps, x, check))(x)

    assert not loops_left(jaxfuse.explain(jax.vmap(one), integers(0, 9, 4096), array(4096)))


def test_the_state_of_a_loop_that_lanes_leave_apart_is_their_own():
    def one(steps, x):
        def step(_, x):
            check = lambda k, y: eqx.error_if(y + 1, x + k < 0, "a negative number")
            return lax.fori_loop(0, steps, lambda _, y: lax.fori_loop(0, 3, check, y), x)

        return lax.fori_loop(0, steps, step, x)

    assert not loops_left(jaxfuse.explain(jax.vmap(one), integers(0, 9, 4096), array(4096)))
