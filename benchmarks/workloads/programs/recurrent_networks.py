"""Recurrent networks in Flax and Equinox."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.workloads.base import f32
from benchmarks.workloads.programs.common import program


def linen_lstm(hidden, grad):
    def model():
        import flax.linen as nn

        return nn.RNN(nn.LSTMCell(hidden))

    def forward(params, x):
        return model().apply(params, x)

    def train(params, x):
        return jax.value_and_grad(lambda p: jnp.mean((forward(p, x) - 0.5) ** 2))(params)

    def make(d, s):
        x = d.normal(*s((128, 256, 32), (3, 6, 4)))
        return jax.jit(model().init)(d.key(), x), x

    name = f"linen_lstm{hidden}_{'grad' if grad else 'fwd'}"
    return program(name, train if grad else forward, make, needs=("flax.linen",))


@functools.cache  # a pytree of another class would not fit the compiled program
def classifier_class():
    import equinox as eqx

    class Classifier(eqx.Module):
        cell: eqx.nn.GRUCell
        head: eqx.nn.Linear

        def __call__(self, xs):
            h, _ = lax.scan(
                lambda h, x: (self.cell(x, h), None), jnp.zeros(self.cell.hidden_size), xs
            )
            return self.head(h)[0]

    return Classifier


def eqx_gru_model(key, n_in, hidden):
    import equinox as eqx

    a, b = jax.random.split(key)
    return classifier_class()(eqx.nn.GRUCell(n_in, hidden, key=a), eqx.nn.Linear(hidden, 1, key=b))


def eqx_gru(model, x, y):
    import equinox as eqx
    import optax

    loss = lambda m: optax.sigmoid_binary_cross_entropy(jax.vmap(m)(x), y).mean()
    value, grads = eqx.filter_value_and_grad(loss)(model)
    return value, jax.tree.leaves(grads)


def eqx_gru_args(hidden):
    def make(d, s):
        batch, time = s((256, 200), (4, 6))
        return (
            eqx_gru_model(d.key(), 2, hidden),
            d.normal(batch, time, 2),
            d.ints(2, batch, dtype=f32),
        )

    return make


PROGRAMS = [
    *(linen_lstm(hidden, grad=False) for hidden in (32, 64, 128, 256)),
    *(linen_lstm(hidden, grad=True) for hidden in (64, 128)),
    program("eqx_gru64_grad", eqx_gru, eqx_gru_args(64), needs=("equinox", "optax")),
]
