"""Loops that are pruned, left early, run in lockstep or trapped, on arrays that are sharded."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from fuzz.library import lowered_through
from loops.team_programs import repeated
from sharding.meshes import compare, make_mesh, normal, place, shapes

pytestmark = pytest.mark.jax_facing

ONE_REDUCTION = ["all-reduce"]  # of the counts or the traps, where XLA has one on every step


def pruned(x):
    def step(state):
        i, unused, same, x = state
        return i + 1, jnp.cos(unused), same, jnp.sin(x + same) - x.mean(1, keepdims=True)

    return lax.while_loop(lambda state: state[0] < 3, step, (0, x, x, x))[2:]


def halved(step):
    test = lambda state: jnp.any(state[1] > 0.1)
    return lambda x: lax.while_loop(test, lambda state: (state[0] + 1, step(state[1])), (0, x))


masked = halved(lambda x: jnp.where(x > 0.1, x / 2, x))


def trapping(x):
    def step(_, x):
        on_host = lambda x: x + jax.pure_callback(lambda x: x * 0 + 9, *[x.max()] * 2)
        return lax.cond(jnp.any(x > 50), on_host, lambda x: x, x * 2)

    return lax.fori_loop(0, 3, step, x)


def borrowed(x):
    sweep = lambda _, x: lax.fori_loop(1, 9, lambda j, x: x.at[:, j].add(x[:, j - 1] / 2), x)
    return lax.fori_loop(0, 3, sweep, x)


def expanded(x):
    doubled = lowered_through(lambda x: [x * 2])
    return lax.fori_loop(0, 3, lambda _, x: jnp.sin(x) * doubled(jnp.cos(1.0))[0], x)


def test_each_device_runs_its_own_lanes(kernels, mesh):
    function = lambda x: (pruned(x)[1], borrowed(x), expanded(x), masked(x)[1])
    compare(function, place(mesh, normal(64, 40), "x"))
    assert shapes(kernels) == {((16, 40),): 4 * 4}


def test_xla_runs_a_pruned_loop_whose_problems_are_cut(kernels, mesh):
    compare(pruned, place(mesh, normal(64, 40), None, "x"))
    assert not shapes(kernels)


def test_all_devices_run_in_lockstep(kernels, mesh):
    function = halved(lambda x: x / 2)
    x = normal(256) * np.repeat(np.float32([1, 100, 0, 1]), 64)
    compare(function, place(mesh, x, "x"), added=ONE_REDUCTION)
    assert shapes(kernels)


def test_a_trap_on_one_device(kernels, mesh):
    x = np.where(np.arange(256) == 200, 20, normal(256))
    compare(trapping, place(mesh, x, "x"), added=ONE_REDUCTION)
    assert ((64,),) in shapes(kernels)


def centred(x):
    return x - x.mean(1, keepdims=True)


CUT = {
    "lockstep": halved(lambda x: centred(x) / 2),
    "trap": lambda x: lax.fori_loop(0, 2, lambda _, x: trapping(centred(x)), x),
}


@pytest.mark.parametrize("name", CUT)
def test_problems_that_are_cut(kernels, mesh, name):
    """XLA's loop stands in for lockstep. A trap has no fallback, so its state is gathered."""
    added = [*ONE_REDUCTION * 2, "all-gather"]
    compare(CUT[name], place(mesh, normal(64, 8), None, "x"), added=added)
    assert bool(shapes(kernels)) == (name == "trap")


def in_stages(x):
    def step(t, x):
        first = lax.select(t == 0, 0, 1)
        return lax.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] / 2), (first, x))[1]

    return lax.fori_loop(0, 3, step, x)


def with_a_total(x):
    def step(i, state):
        x, total = state
        return jnp.sin(x), total + jnp.where(i > 0, x.sum(), first)

    first = x[0] * 2
    return x + lax.fori_loop(0, 30, step, (x, x[0]))[1]


def test_inside_shard_map(kernels):
    def function(x):
        on_host = lambda x: x + jax.pure_callback(lambda x: x * 0 + 9, x, x)
        trap = lambda _, x: lax.cond(jnp.any(x > 50), on_host, lambda x: x, x * 2)
        count, small = masked(x)
        unmasked = halved(lambda x: x / 2)(x)[1]
        return lax.fori_loop(0, 3, trap, x), small + count, unmasked, in_stages(x), with_a_total(x)

    mesh, x = make_mesh("Explicit"), np.where(np.arange(256) == 200, 20, normal(256))
    mapped = lambda f: jax.shard_map(f, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))
    compare(function, place(mesh, x, "x"), around=mapped)
    assert ((64,),) in shapes(kernels)


def summed(h, w):
    added = lambda h: jnp.dot(h.sum(0)[0], w[0].T, out_sharding=jax.P())
    step = lambda state, _: ((jnp.sin(state[0]), state[1] + added(state[0])), None)
    return lax.scan(step, (h, jnp.zeros(4)), length=5)[0]


convolved = repeated(lambda u, w: lax.conv(u, w, (1,), "SAME"))
REWRITTEN = {
    "convolution": (lambda u, w: jax.grad(lambda w: convolved(u, w).sum())(w), ()),
    "scatter": (repeated(jax.vmap(lambda u, _: u.at[:, np.arange(20)].set(-u), (0, None))), ()),
    "reshape": (repeated(jax.vmap(lambda u, _: lax.reshape(u, u.shape, (1, 0)), (0, None))), ()),
    "product": (summed, (None, "x")),
}


@pytest.mark.parametrize("name", REWRITTEN)
def test_no_pass_makes_types_that_explicit_sharding_rejects(name):
    (function, spec), mesh = REWRITTEN[name], make_mesh("Explicit")
    with jax.set_mesh(mesh):
        u, w = place(mesh, normal(8, 4, 20), "x"), place(mesh, normal(4, 4, 20) / 9, *spec)
        compare(function, u, w, tolerance=1e-4, added=["all-gather"] * (name == "product"))
