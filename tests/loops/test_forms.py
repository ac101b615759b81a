"""Each form of loop, and each way to come by lanes, gives one kernel."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, vmap

import jaxfuse
from loops.loop_checks import LANES, STEPS, assert_fuses, assert_same, integers, normal, uniform

pytestmark = pytest.mark.jax_facing

XS = normal(STEPS, LANES)


def smooth(xs, **options):
    def step(h, x):
        h = 0.9 * h + jnp.tanh(x)
        return h, h

    return lax.scan(step, jnp.zeros(xs.shape[1:]), xs, **options)


def pytree_carry(xs):
    def step(state, x):
        (low, high), count = state["range"], state["count"] + 1
        mean = state["mean"] + (x - state["mean"]) / count
        bounds = jnp.minimum(low, x), jnp.maximum(high, x)
        return {"range": bounds, "mean": mean, "count": count}, None

    return lax.scan(step, {"range": (xs[0], xs[0]), "mean": xs[0], "count": 0}, xs)[0]


def time_in_between(x):
    return jnp.moveaxis(smooth(jnp.moveaxis(x, 1, 0))[1], 0, 1)


def with_chains(x, gain):
    final, ys = smooth((x * gain + 1).T)
    return jnp.exp(-final), jax.nn.relu(ys.T) + x


def logistic(x, steps):
    return lax.fori_loop(0, steps, lambda i, x: 0.5 * x * (1 - x) + 0.01 * i, x)


def newton(a):
    def step(state):
        return (state[0] + a / state[0]) / 2, state[1] + 1

    return lax.while_loop(lambda state: jnp.abs(state[0] ** 2 - a) > 1e-3 * a, step, (a, 0))


def collatz(n):
    """It never ends for zero, which is what a lane past the end would hold."""

    def step(state):
        n, count = state
        return lax.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), count + 1

    return lax.while_loop(lambda state: state[0] != 1, step, (n, 0))[1]


def while_in_scan(ns):
    return lax.scan(lambda total, n: (total + collatz(n), total), 0, ns)


def while_in_while(n):
    def step(state):
        return state[0] - 1, state[1] + collatz(state[0] + 1)

    return lax.while_loop(lambda state: state[0] > 0, step, (n, 0))[1]


def while_in_a_branch_not_taken(ns):
    def step(total, n):
        return total + lax.cond(n > 0, collatz, jnp.negative, n), None

    return lax.scan(step, 0, ns)[0]


def scan_in_scan(xs):
    def step(h, x):
        final, ys = smooth(x + h)
        return 0.1 * final, ys

    return lax.scan(step, xs[0, 0], xs)


def switching(xs, modes):
    def step(h, inputs):
        x, mode = inputs
        return lax.switch(mode, [jnp.add, jnp.subtract, lambda h, x: h / 2], h, x), h

    return lax.scan(step, xs[0], (xs, modes))


FORMS = {
    "scan": (smooth, XS),
    "reverse_unrolled": (partial(smooth, reverse=True, unroll=4), XS),
    "pytree_carry": (pytree_carry, XS),
    "single_lane": (smooth, normal(STEPS)),
    "time_last": (vmap(smooth), normal(LANES, STEPS)),
    "time_in_between": (time_in_between, normal(20, STEPS, 12)),
    "nested_vmaps": (vmap(vmap(smooth, 1, 0), 1), normal(STEPS, 20, 12)),
    "chains_and_transposes": (with_chains, normal(LANES, STEPS), normal(STEPS)),
    "scan_in_map": (partial(lax.map, smooth), normal(LANES, STEPS)),
    "traced_bound": (logistic, uniform(0, 1, LANES), np.int32(7)),
    "bound_for_each_lane": (vmap(logistic), uniform(0, 1, LANES), integers(-2, 9, LANES)),
    "newton": (vmap(vmap(newton)), uniform(0.5, 900, 20, 11)),
    "while_in_scan": (vmap(while_in_scan), integers(1, 9, LANES, 3)),
    "while_in_while": (vmap(while_in_while), integers(0, 5, LANES)),
    "while_in_a_branch_not_taken": (while_in_a_branch_not_taken, integers(-3, 9, STEPS)),
    "scan_in_scan": (scan_in_scan, normal(3, STEPS, LANES)),
    "short_scan_in_scan": (scan_in_scan, normal(STEPS, 3, LANES)),
    "switch": (switching, XS, integers(-1, 4, STEPS)),
    "switch_for_each_lane": (vmap(switching, 1), XS, integers(-1, 4, STEPS, LANES)),
}


@pytest.mark.parametrize("name", FORMS)
def test_one_kernel(name, backend, launches):
    assert_fuses(launches, *FORMS[name])


def test_vmaps_outside_fuse(backend, launches):
    fused = vmap(vmap(jaxfuse.fuse(smooth)))
    assert_fuses(launches, vmap(vmap(smooth)), normal(20, 12, STEPS), fused=fused)


@pytest.mark.parametrize("batch_size", [None, 8])
def test_the_steps_of_a_map_are_lanes(batch_size, backend, launches):
    function = partial(lax.map, lambda p: p / jnp.linalg.norm(p), batch_size=batch_size)
    assert_same(jaxfuse.fuse(function), function, normal(LANES, 3))
    assert [plan.size for kernel in launches for plan in kernel.plans] in ([LANES], [LANES // 8])


@pytest.mark.parametrize("length", [0, 1])
def test_a_scan_too_short_to_be_a_loop(length, backend, launches):
    def function(xs):
        final, ys = smooth(xs)
        return jnp.exp(final + xs.sum(0)), ys

    assert_same(jaxfuse.fuse(function), function, normal(length, LANES))
    assert not any(plan.loops for kernel in launches for plan in kernel.plans)
    assert launches or not length


def test_results_that_need_the_final_carry_wait_for_it(backend, launches):
    def function(xs):
        final, ys = smooth(xs)
        return ys - final

    assert_fuses(launches, function, XS, others=1)


def test_the_code_does_not_grow_with_the_steps():
    def lines(steps):
        xs = jax.ShapeDtypeStruct((steps, LANES), jnp.float32)
        bent = lambda xs: lax.scan(lambda h, x: (jnp.tanh(h + x),) * 2, xs[0], xs, unroll=True)[1]
        (kernel,) = jaxfuse.explain(bent, xs).kernels
        return kernel.source.count("\n")

    assert lines(1 << 12) == lines(1 << 20)


def test_what_does_not_change_is_computed_before_the_loop(launches):
    def function(x, rate):
        return lax.fori_loop(0, STEPS, lambda _, x: x * jnp.exp(-rate) + 1, x)

    assert_fuses(launches, function, normal(LANES), uniform(0, 1, LANES))
    (plan,) = launches[0].plans
    (exp,) = [value for value in plan.values if hasattr(value, "op") and value.op.name == "exp"]
    assert plan.loops[0].step not in exp.axes
