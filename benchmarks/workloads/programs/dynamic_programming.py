"""Alignments, optimal transport and structured losses."""

import jax
import jax.numpy as jnp
from jax import lax, vmap
from jax.scipy import special

from benchmarks.workloads.base import f32
from benchmarks.workloads.programs.common import program


def table_rows(costs, first_row, first_column, cell):
    def row(above, inputs):
        def step(left, x):
            value = cell(left, *x)
            return value, value

        values = lax.scan(step, inputs[0], (above[:-1], above[1:], inputs[1]))[1]
        return jnp.append(inputs[0], values), None

    return lax.scan(row, first_row, (first_column, costs))[0][-1]


def dtw(a, b):
    def distance(a, b):
        cell = lambda left, diagonal, up, cost: cost + jnp.minimum(left, jnp.minimum(diagonal, up))
        edge = jnp.full(len(b) + 1, jnp.inf).at[0].set(0)
        return table_rows(jnp.abs(a[:, None] - b), edge, jnp.full(len(a), jnp.inf), cell)

    return vmap(distance)(a, b)


def sinkhorn(cost):
    def transport(cost):
        def step(_, potentials):
            f = -0.05 * special.logsumexp((potentials[1] - cost) / 0.05, 1)
            return f, -0.05 * special.logsumexp((f[:, None] - cost) / 0.05, 0)

        return lax.fori_loop(0, 200, step, (jnp.zeros(len(cost)),) * 2)

    return vmap(transport)(cost)


def ctc(logits, logit_pad, labels, label_pad):
    import optax

    return jax.value_and_grad(lambda x: optax.ctc_loss(x, logit_pad, labels, label_pad).mean())(
        logits
    )


def ctc_args(d, s):
    batch, time, vocab, n = s((32, 500, 256, 100), (2, 12, 7, 4))
    pad = lambda n: (jnp.arange(n) >= n - d.ints(n // 4 + 1, batch, 1)).astype(f32)
    return d.normal(batch, time, vocab), pad(time), 1 + d.ints(vocab - 1, batch, n), pad(n)


def crf_log_partition(transitions, emissions, lengths):
    def one(emissions, length):
        def step(alpha, t):
            emission, live = t
            return jnp.where(
                live, jax.nn.logsumexp(alpha[:, None] + transitions, 0) + emission, alpha
            ), None

        live = jnp.arange(1, emissions.shape[0]) < length
        return jax.nn.logsumexp(lax.scan(step, emissions[0], (emissions[1:], live))[0])

    return jax.vmap(one)(emissions, lengths)


def crf_grad(tags):
    def train(transitions, emissions, lengths):
        return jax.value_and_grad(lambda *a: crf_log_partition(*a, lengths).mean(), (0, 1))(
            transitions, emissions
        )

    def make(d, s):
        batch, time = s((64, 256), (3, 6))
        return d.normal(tags, tags), d.normal(batch, time, tags), time - d.ints(time // 2, batch)

    return program(f"crf{tags}_grad", train, make)


PROGRAMS = [
    program(
        "dtw",
        dtw,
        lambda d, s: (d.normal(s(1024, 3), s(100, 20)), d.normal(s(1024, 3), s(100, 20))),
    ),
    program("sinkhorn", sinkhorn, lambda d, s: (d.uniform(0, 1, s(256, 2), s(64, 12), s(64, 12)),)),
    program("optax_ctc_grad", ctc, ctc_args, needs=("optax",)),
    crf_grad(37),
]
