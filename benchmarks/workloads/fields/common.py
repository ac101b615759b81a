"""What the programs of several fields share."""

from itertools import pairwise

import jax
import jax.numpy as jnp

from benchmarks.workloads.base import Workload
from benchmarks.workloads.programs.common import dense


class Programs(list):
    def add(self, make, name=None, flips=False):
        """Registers a function whose arguments come from `make(draw, size)`."""

        def register(fn):
            self.append(Workload(name or fn.__name__, "fields", fn, make, flips=flips))
            return fn

        return register


def layers(d, *widths):
    return [(dense(d, m, n), 0.1 * d.normal(n)) for m, n in pairwise(widths)]


def mlp(params, x, activation=jnp.tanh):
    for w, b in params[:-1]:
        x = activation(x @ w + b)
    w, b = params[-1]
    return x @ w + b


def adam_state(params):
    """As in the middle of training: a first step would divide each gradient by its own size."""
    filled = lambda value: jax.tree.map(lambda p: jnp.full_like(p, value), params)
    return params, filled(0.0), filled(1e-4)


def trained(loss):
    """Turns `loss(params, *batch)` into one step of Adam."""

    def step(state, *batch):
        params, mean, square = state
        value, grads = jax.value_and_grad(loss)(params, *batch)
        mean = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, mean, grads)
        square = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, square, grads)
        update = lambda p, m, v: p - 1e-3 * m / (jnp.sqrt(v) + 1e-8)
        return value, (jax.tree.map(update, params, mean, square), mean, square)

    step.__name__ = loss.__name__
    return step


def cross_entropy(logits, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], -1).mean()


def squared_distances(x, y):
    return (x * x).sum(1)[:, None] - 2 * x @ y.T + (y * y).sum(1)


def unit(x):
    return x / jnp.linalg.norm(x, axis=-1, keepdims=True)
