"""Sorts and running results in a step: unrolled if short, and as inner loops if long."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxfuse
from jaxfuse.planner import listing
from loops.loop_checks import LANES, assert_fuses, assert_same, loop_plans, loops_left, normal

SPECIAL = np.float32([np.nan, 0.0, -0.0, np.inf, -np.inf, 1, 1])
OPERATIONS = {
    "argsort": lambda x: jnp.argsort(x, axis=1),
    "two_keys": lambda x: lax.sort((x > 0, jnp.round(x), x), dimension=1, num_keys=2)[2],
    "top_k": lambda x: lax.top_k(x, 6),
    "running": lambda x: (jnp.cumsum(x, 1), lax.cummax(x, 1, reverse=True)),
}


@functools.cache
def in_steps(name):
    step = lambda x, shift: (x * shift, OPERATIONS[name](x))
    return lambda x: lax.scan(step, x, jnp.float32([2, 0.5, 4]))[1]


@functools.cache
def rows(length):
    x = normal(LANES, length)
    x[::2, :7] = SPECIAL
    return np.random.default_rng(0).permuted(x, axis=1)


@pytest.mark.parametrize("length", [7, 20])
@pytest.mark.parametrize("name", OPERATIONS)
def test_the_order_is_that_of_xla(backend, launches, monkeypatch, name, length):
    monkeypatch.setattr(
        listing, "xla_time", lambda *_: 1e9
    )  # a long sort of few lanes does not pay
    assert_fuses(launches, in_steps(name), rows(length))


def narrow_running_sums(x):
    return lax.scan(lambda x, _: (-x, jnp.cumsum(x, 1)), x, length=2)[1]


def test_a_narrow_running_sum_does_not_stall(backend, launches, monkeypatch):
    monkeypatch.setattr(listing, "xla_time", lambda *_: 1e9)
    sums = jaxfuse.fuse(narrow_running_sums)(jnp.ones((LANES, 320), jnp.bfloat16))
    assert loop_plans(launches)
    assert (sums[0] == np.arange(1, 321).astype(jnp.bfloat16)).all()


@pytest.mark.usefixtures("no_teams")
def test_a_lengthy_one_of_constants_is_done_before_the_loop():
    def function(x, a):
        step = lambda _, x: x * jnp.linalg.eigvalsh(a)[0] + jnp.sort(a.ravel())[3]
        return lax.fori_loop(0, 5, step, x)

    args = normal(LANES), normal(5, 5) / 3
    report = jaxfuse.explain(function, *args)
    assert not loops_left(report) and "sort" in [entry.primitive for entry in report.left_to_xla]
    assert_same(jaxfuse.fuse(function), function, *args)


def with_shared_times(x):
    def step(i, state):
        x, time, times = state
        return jnp.sin(x + time), time + 0.5, times.at[i].set(time + times[jnp.maximum(i - 1, 0)])

    return lax.fori_loop(0, 19, step, (x, 0.0, jnp.ones(2000)))


def test_a_large_array_that_lanes_share_gets_a_loop_of_its_own(backend, launches):
    assert_same(jaxfuse.fuse(with_shared_times), with_shared_times, normal(LANES))
    plans = [plan for kernel in launches for plan in kernel.plans if plan.loops]
    assert sorted(plan.size for plan in plans) == [1, LANES]
    assert not any(plan.local_buffers for plan in plans)
