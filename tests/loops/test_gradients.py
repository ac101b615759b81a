"""A gradient is a forward and a reverse kernel, and sums across lanes wait until after them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, vmap

import jaxfuse
from benchmarks.workloads.loops import selective_scan
from loops.loop_checks import LANES, STEPS, assert_fuses, loops_left, normal, uniform

pytestmark = pytest.mark.jax_facing

XS = normal(STEPS, LANES)


def recurrence(update):
    def run(parameter, xs):
        def step(h, x):
            h = update(parameter, h, x)
            return h, h

        return lax.scan(step, jnp.zeros_like(xs[0]), xs)[1]

    return run


@jax.custom_jvp
def spike(v):
    return (v > 0).astype(v.dtype)


spike.defjvp(lambda v, dv: (spike(v[0]), dv[0] / (1 + jnp.abs(v[0])) ** 2))


@jax.custom_vjp
def clip_gradient(x):
    return x


clip_gradient.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.1, 0.1),))


def uneven_steps(rate, xs):
    def step(h, inputs):
        x, dt = inputs
        h = lax.cond(dt > 0.3, lambda: jnp.exp(-rate * dt) * h + x, lambda: h - x)
        return h, h

    return lax.scan(step, xs[0], (xs, jnp.linspace(0.1, 1, len(xs))))[1]


def substeps(rate, xs):
    def update(rate, h, x):
        return lax.fori_loop(0, STEPS, lambda _, h: h - 0.1 * rate * jnp.sin(h), h + x)

    return recurrence(update)(rate, xs)


def indexed(decay, x):
    def step(i, state):
        h = jnp.tanh(decay * state[0] + x[i])
        return h, state[1].at[i].set(h)

    return lax.fori_loop(0, len(x), step, (jnp.zeros_like(x[0]), jnp.zeros_like(x)))[1]


def rotating(angle, xs):
    return jnp.real(recurrence(lambda a, h, x: 0.9 * jnp.exp(1j * a) * h + x)(angle, xs + 0j))


leaky = recurrence(lambda a, h, x: jnp.tanh(a * h + x))
implicit_steps = recurrence(lambda a, h, x: jnp.linalg.solve(a + 2 * jnp.eye(2)[::-1], h + x))
CASES = {
    "scalar": (leaky, 0.7, XS),
    "vector": (leaky, uniform(0, 1, 20), normal(STEPS, 12, 20)),
    "entries": (recurrence(lambda p, h, x: p[0] * jnp.sin(h) + x / p[1]), uniform(1, 2, 2), XS),
    "matrix": (
        vmap(recurrence(lambda w, h, x: jnp.tanh(w @ h + x)), (None, 0)),
        normal(3, 3) / 2,
        normal(LANES, 5, 3),
    ),
    "factor_that_changes": (uneven_steps, 0.7, XS),
    "nested": (substeps, 0.7, XS[:3]),
    "complex": (rotating, 0.7, XS),
    "indexed": (indexed, 0.7, normal(101, LANES)),
    "indexed_under_vmap": (vmap(indexed, (None, 0)), 0.7, normal(LANES, 101)),
    "solve": (vmap(implicit_steps), normal(LANES, 2, 2) / 4, normal(LANES, 3, 2)),
    "custom_jvp": (recurrence(lambda a, h, x: a * h + x - spike(h - 1)), 0.7, XS),
    "custom_vjp": (recurrence(lambda a, h, x: a * clip_gradient(h) + x), 0.7, XS),
}


@functools.cache
def pulled_back(function):
    def both(*args):
        y, pullback = jax.vjp(function, *args)
        return y, pullback(jnp.cos(y))

    return both


@pytest.mark.parametrize("name", CASES)
@pytest.mark.usefixtures("no_teams")
def test_a_forward_and_a_reverse_kernel(name, backend, launches):
    function, *args = CASES[name]
    fused = pulled_back(jaxfuse.fuse(function))
    assert_fuses(launches, pulled_back(function), *args, loops=2, others=3, fused=fused)
    loops = [plan for kernel in launches for plan in kernel.plans if plan.loops]
    assert all(plan.size in (LANES, 12 * 20) for plan in loops), "lanes repeat each other's work"


def selective_shapes(steps, batch, channels, states):
    wide, narrow = (steps, batch, channels), (steps, batch, states)
    return [wide, wide, narrow, narrow, (channels, states)]


def driven(rates, signal):
    def step(h, x):
        h = lax.cond(x > 0, lambda: jnp.tanh(rates * h + x), lambda: rates * h)
        return h, h

    return lax.scan(step, jnp.zeros_like(rates), signal, reverse=True)[1]


x, dt, b, c, a = (normal(*s, seed=n) for n, s in enumerate(selective_shapes(5, 2, LANES, 8)))
SHARED_XS = {
    "selective": (selective_scan, x, np.abs(dt) / 9, b, c, -np.abs(a)),
    "one_signal": (driven, uniform(0, 1, LANES), normal(STEPS)),
}


@pytest.mark.parametrize("name", SHARED_XS)
def test_the_gradient_of_xs_that_lanes_share(name, backend, launches):
    function, *args = SHARED_XS[name]
    fused = pulled_back(jaxfuse.fuse(function))
    assert_fuses(launches, pulled_back(function), *args, loops=2, others=3, fused=fused)


@pytest.mark.parametrize("fuse_first", [True, False])
def test_a_large_selective_scan_stacks_no_more_than_jax(fuse_first, launches):
    args = [jax.ShapeDtypeStruct(s, jnp.float32) for s in selective_shapes(2048, 8, 1536, 16)]
    inner, outer = (jaxfuse.fuse, lambda f: f)[:: 1 if fuse_first else -1]
    jax.jit(outer(pulled_back(inner(selective_scan)))).lower(*args)
    loops = [kernel for kernel in launches if any(plan.loops for plan in kernel.plans)]
    assert len(loops) == 2
    new = [out for k in loops for out in k.outputs if out not in k.in_place.values()]
    assert sum(out.shape == (2048, 8, 1536, 16) for out in new) <= 3  # JAX's residuals


@pytest.mark.usefixtures("no_grids")
def test_terms_that_outweigh_the_xs_and_ys_are_not_stacked():
    def function(rates, signal):
        return lax.scan(lambda h, x: (rates * h + x, jnp.sum(h)), rates, signal)[1]

    (reason,) = loops_left(jaxfuse.explain(function, uniform(0, 1, 10**6), normal(STEPS)))
    assert "mixes 1000000 lanes" in reason and "return the summands" in reason


def test_narrow_terms_are_stacked_before_they_are_widened():
    def function(xs):
        return lax.scan(lambda h, x: (h / 2 + x, jnp.mean(h)), xs[0], xs)[1]

    assert not loops_left(jaxfuse.explain(function, XS.astype(jnp.bfloat16)))


def test_summaries_that_a_user_returns(backend, launches):
    def function(xs, readout):
        def step(state, x):
            h, total = jnp.tanh(state[0] + x), state[1]
            energy = jnp.sum(h * h)
            summaries = jnp.sqrt(energy), jnp.argmax(h), h @ readout, jnp.mean(x), readout.sum()
            return (h, total + energy), (h, summaries)

        return lax.scan(step, (xs[0], 0.0), xs)

    assert_fuses(launches, function, XS, normal(LANES, 3), others=4)


def test_totals_that_a_user_carries(backend, launches):
    def function(xs, steps):
        def step(i, state):
            h, fired, balance = state
            h = 0.5 * h + xs[i]
            return h, fired + jnp.sum(h > 1), balance - jnp.mean(h * h)

        return lax.fori_loop(0, steps, step, (xs[0], 3, 1.0))

    assert_fuses(launches, function, XS, np.int32(STEPS), others=2)


def test_an_average_over_no_steps_keeps_its_initial_value(launches):
    def function(xs, steps):
        return lax.fori_loop(0, steps, lambda i, total: total + jnp.sum(xs[i]) / steps, 1.0)

    assert_fuses(launches, function, XS, np.int32(0), others=1)


def test_a_moved_sum_does_not_overflow_where_each_step_fits(backend, launches):
    def function(xs):
        def step(total, x):
            return total + lax.reduce_sum(x, [0]).astype(jnp.float32), None

        return lax.scan(step, 0.0, xs)[0]

    assert_fuses(launches, function, np.full((STEPS, 256), 64, np.float16), others=1)


def test_terms_that_cancel_are_not_rounded_before_their_sum(backend, launches):
    def function(xs, scale):
        def step(total, x):
            return total + jnp.sum(x).astype(jnp.bfloat16) * scale, None

        return lax.scan(step, jnp.bfloat16(0), xs)[0]

    xs = np.tile(np.float32([1001, -1000]), (4, LANES // 2))  # bfloat16 takes 1001 for 1000
    assert jaxfuse.fuse(function)(xs, jnp.bfloat16(0.5)) == 4 * 100 * 0.5
    assert any(plan.loops for kernel in launches for plan in kernel.plans)
