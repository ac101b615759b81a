"""Small matrices and running sums, outside any loop."""

import jax.numpy as jnp
from jax import lax

from benchmarks.workloads.programs.common import exact, program


def matrices(full):
    return lambda d, s: (0.15 * d.normal(s(full, 5), 3, 3) + jnp.eye(3),)


@exact
def neo_hookean_stress(F):
    inverse_t = jnp.linalg.inv(F).mT
    return F - inverse_t + 2 * jnp.log(jnp.abs(jnp.linalg.det(F)))[:, None, None] * inverse_t


def cumsum_drawdown(returns):
    path = jnp.cumsum(0.01 * returns, 1)
    return (lax.cummax(path, 1) - path).max(1)


def associative_recurrence(a, b):
    return lax.associative_scan(lambda x, y: (x[0] * y[0], y[0] * x[1] + y[1]), (a, b))[1]


PROGRAMS = [
    program("neo_hookean_stress", neo_hookean_stress, matrices(1 << 20)),
    program("cumsum_drawdown", cumsum_drawdown, lambda d, s: (d.normal(s(65536, 3), s(1000, 40)),)),
    program(
        "associative_recurrence",
        associative_recurrence,
        lambda d, s: (
            d.uniform(0.5, 1, s(4096, 40), s(4096, 3)),
            d.normal(s(4096, 40), s(4096, 3)),
        ),
    ),
]
