"""Running results on several devices: rows stay on theirs, and nothing gains a collective."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from jaxfuse.planner import limits
from sharding.meshes import collectives, compare, make_mesh, normal, place, shapes

pytestmark = pytest.mark.jax_facing


def drawdown(x, axis=1):
    path = jnp.cumsum(0.1 * x, axis)
    return (lax.cummax(path, axis) - path).max(axis)


def test_each_device_takes_its_rows(kernels, mesh):
    assert not collectives(compare(drawdown, place(mesh, normal(8, 40), "x")))
    assert shapes(kernels) == {((2, 40),): 4}


@pytest.mark.slow
def test_a_gradient_and_its_loss(kernels, mesh):
    loss = lambda x: jnp.sum(jnp.cumprod(1 + 0.1 * x, 1) ** 2)
    compiled = compare(jax.value_and_grad(loss), place(mesh, normal(8, 32), "x"))
    assert collectives(compiled) == {"all-reduce": 1}
    assert shapes(kernels)[((2, 32),)] == 4


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "axis"), [((8, 40), 1), ((8, 200), 1), ((200, 8), 0)])
@pytest.mark.parametrize("spec", [("x",), (None, "x")])
def test_any_axis_may_be_sharded(kernels, monkeypatch, shape, axis, spec):
    monkeypatch.setattr(limits, "ROW_VALUES", 64)
    x = place(make_mesh("Auto"), normal(*shape), *spec)
    compare(lambda x: (drawdown(x, axis), jnp.sum(jnp.cumsum(x, axis) ** 2)), x)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["cumsum", "cumlogsumexp"])
@pytest.mark.parametrize(("shape", "axis"), [((8, 40), 1), ((8, 150), 1), ((8, 70, 9), 1)])
def test_every_way_works_under_shard_map(kernels, mesh, monkeypatch, shape, axis, kind):
    monkeypatch.setattr(limits, "ROW_VALUES", 64)

    def function(x, scale):
        y = getattr(lax, kind)(x, axis, reverse=True) * lax.cummax(scale, axis)
        return y, y.max(axis)

    manual = lambda f: jax.shard_map(f, in_specs=(jax.P("x"), jax.P()), out_specs=jax.P("x"))
    x, scale = place(mesh, normal(*shape), "x"), place(mesh, normal(2, *shape[1:]))
    compiled = compare(function, x, scale, around=manual)
    assert shapes(kernels) and "reduce-window" not in compiled.as_text()
