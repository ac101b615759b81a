"""Flax linen, Equinox and Optax, as their users write them."""

import sys
from functools import partial

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxfuse
from common import assert_trees_close
from jaxfuse.frontend.fuse import unfused

pytestmark = pytest.mark.jax_facing

X = np.linspace(-1, 1, 12, dtype=np.float32).reshape(4, 3)
KEY = jax.random.key(0)


assert_same = partial(assert_trees_close, rtol=1e-4, atol=1e-5)


def test_flax_is_not_needed(monkeypatch):
    for name in [name for name in sys.modules if name.partition(".")[0] == "flax"]:
        monkeypatch.setitem(sys.modules, name, None)  # which makes importing it an error
    assert_same(jaxfuse.fuse(lambda x, _: -x)(X, "text"), -X)


def linen_model(wrap):
    class Block(nn.Module):
        @wrap
        @nn.compact
        def __call__(self, x, train):
            x = nn.BatchNorm(use_running_average=not train)(x)
            return nn.Dropout(0.25, deterministic=not train)(jnp.tanh(x))

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = wrap(lambda x, layer: layer(x) * 2)(x, layer=nn.Dense(3))
            x = wrap(nn.LayerNorm())(x)
            block = Block()
            return block(block(x, True), train=True) + nn.Dense(3)(x)

    return Model()


def test_bound_linen_modules_create_and_update_their_variables(launches):
    def run(model):
        variables = model.init(KEY, X)

        def loss(params):
            state = variables | {"params": params}
            y, stats = model.apply(state, X, rngs={"dropout": KEY}, mutable="batch_stats")
            return (y**2).mean(), stats

        return variables, jax.value_and_grad(loss, has_aux=True)(variables["params"])

    fused, plain = linen_model(jaxfuse.fuse), linen_model(lambda f: f)
    assert_same(jax.jit(lambda: run(fused))(), jax.jit(lambda: run(plain))())
    assert launches


def test_linen_apply_and_a_bound_module_out_of_reach():
    model, variables = nn.Dense(3, use_bias=False), {"params": {"kernel": X[:3]}}
    assert_same(jaxfuse.fuse(model.apply)(variables, X), X @ X[:3])
    assert_same(jaxfuse.fuse(lambda m, v: m.apply(v, X))(model, variables), X @ X[:3])
    with pytest.raises(TypeError, match="an argument of its own"):
        jaxfuse.fuse(lambda layers, x: layers[0](x))([model.bind(variables)], X)


class Gate(eqx.Module):
    weight: jax.Array
    activation: object
    flip: bool

    @jaxfuse.fuse
    def __call__(self, x):
        return self.activation(x * self.weight) * (-1 if self.flip else 1)


def test_equinox_modules_with_leaves_that_are_not_arrays(launches):
    gate = Gate(jnp.asarray(X[0]), jax.nn.silu, True)
    plain = unfused(Gate.__call__)
    assert_same(gate(X), plain(gate, X))
    assert_same(unfused(gate.__call__)(X), plain(gate, X))
    grads = eqx.filter_jit(eqx.filter_grad(lambda gate: gate(X).sum()))(gate)
    assert_same(grads, eqx.filter_jit(eqx.filter_grad(lambda gate: plain(gate, X).sum()))(gate))
    doubled = jaxfuse.fuse(lambda g: eqx.tree_at(lambda g: g.weight, g, g.weight * 2))(gate)
    assert (doubled.activation, doubled.flip) == (jax.nn.silu, True)
    assert launches


def test_equinox_layers_branch_on_their_numbers_also_after_a_step():
    @jaxfuse.fuse(fallback="xla")
    def step(layers, x, gain):
        assert isinstance(gain, jax.Array)
        dropout, pool = layers  # at a rate of 0 no key is needed, and the pool starts from -inf
        return layers, jax.grad(lambda x: pool(dropout(x)).sum() * gain)(x)

    layers = [eqx.nn.Dropout(0.0), eqx.nn.MaxPool1d(2, 2)]
    for gain in (1.0, 2.0):
        layers, gradient = step(layers, np.float32([[1, 2, 4, 3]]), gain)
        np.testing.assert_array_equal(gradient, [[0, gain, gain, 0]])


def test_an_optax_update(launches):
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1))
    params = {"w": X, "b": X[0]}

    def step(params, state):
        updates, state = optimizer.update(jax.tree.map(jnp.sin, params), state, params)
        return optax.apply_updates(params, updates), state

    fused, plain, start = jaxfuse.fuse(step), jax.jit(step), (params, optimizer.init(params))
    assert_same(fused(*fused(*start)), plain(*plain(*start)))
    assert launches
