"""Flax nnx objects as arguments, whose updates must reach the caller."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxfuse
from common import assert_trees_close, import_nnx
from jaxfuse.frontend.fuse import trace

nnx = import_nnx()
pytestmark = pytest.mark.jax_facing

X = np.linspace(-1, 1, 12, dtype=np.float32).reshape(4, 3)

assert_same = partial(assert_trees_close, rtol=1e-4, atol=1e-5)


class Net(nnx.Module):
    def __init__(self):
        self.weight = nnx.Param(jnp.asarray(X.T @ X))
        self.tied = self.weight
        rngs = nnx.Rngs(0)
        self.norm, self.drop = nnx.BatchNorm(3, rngs=rngs), nnx.Dropout(0.25, rngs=rngs)

    def __call__(self, x):
        return self.drop(jnp.tanh(self.norm(x @ self.weight[...]))) @ self.tied[...]


def train_step(model, optimizer, x):
    loss, grads = nnx.value_and_grad(lambda model: (model(x) ** 2).mean())(model)
    optimizer.update(model, grads)
    return loss


def train(step):
    model = Net()
    optimizer = nnx.Optimizer(model, optax.sgd(0.01, momentum=0.9), wrt=nnx.Param)
    losses = [step(model, optimizer, X) for _ in range(3)]
    assert optimizer.step[...] == 3 and model.tied is model.weight
    return losses, nnx.state((model, optimizer))


@pytest.fixture(scope="module")
def trained():
    return train(nnx.jit(train_step))


@pytest.mark.parametrize(
    "make",
    [
        lambda: jaxfuse.fuse(train_step, donate_argnums=(0, 1)),
        lambda: nnx.jit(jaxfuse.fuse(train_step)),
    ],
    ids=["eager", "under nnx.jit"],
)
def test_an_nnx_training_step_trains(make, trained, launches):
    assert_same(train(make()), trained)
    assert launches


def test_a_fused_nnx_module_follows_its_state_and_mode(launches):
    model, plain = Net(), Net()
    fused, reference = jaxfuse.fuse(model), nnx.jit(Net.__call__)
    trace(fused, [X], {})
    assert_same(nnx.state(model), nnx.state(plain))
    for mode in ("train", "train", "eval"):
        getattr(model, mode)()
        getattr(plain, mode)()
        assert_same(fused(X), reference(plain, X))
    assert_same(nnx.state(model), nnx.state(plain))
    assert launches


def test_nnx_objects_are_returned_as_themselves_and_keep_their_structure():
    model = Net()
    assert jaxfuse.fuse(lambda model: model)(model) is model
    with pytest.raises(TypeError, match=r"Create the nnx\.Variable before the call"):
        jaxfuse.fuse(lambda model, x: setattr(model, "seen", nnx.Variable(x)))(model, X)


def test_an_nnx_update_cannot_escape_an_outer_trace():
    counter = nnx.Variable(jnp.zeros(()))

    @jaxfuse.fuse
    def count(counter):
        counter[...] += 1

    with pytest.raises(Exception, match="different trace level"):
        jax.jit(lambda: count(counter))()
    assert counter[...] == 0
