"""Updates of a whole pytree."""

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.workloads.base import (
    Workload,
)


def fifty_steps(update):
    """Many updates a call, since passing a thousand arguments to JAX costs more than one update."""

    def run(params, m, v, grads, step):
        def one(i, state):
            return update(*state, lax.optimization_barrier((grads, i))[0], step + i)

        return lax.fori_loop(0, 50, one, (params, m, v))

    return run


def adamw(params, m, v, grads, step):
    m = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, m, grads)
    v = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, v, grads)
    c1, c2 = 1 - 0.9**step, 1 - 0.999**step
    params = jax.tree.map(
        lambda p, m, v: p - 1e-3 * (m / c1 / (jnp.sqrt(v / c2) + 1e-8) + 0.01 * p), params, m, v
    )
    return params, m, v


def adamw_args(draw, shapes):
    def tree(low):
        return [draw.uniform(low, 1, *shape) for shape in shapes]

    return tree(-1), tree(-1), tree(0.1), tree(-1), jnp.float32(7)


def transformer_shapes(layers, d, vocab):
    block = [
        (d,),
        (d,),
        (d, 3 * d),
        (3 * d,),
        (d, d),
        (d,),
        (d,),
        (d,),
        (d, 4 * d),
        (4 * d,),
        (4 * d, d),
        (d,),
    ]
    return [(vocab, d), (1024, d), *block * layers, (d,), (d,)]


WORKLOADS = [
    Workload(
        "adamw_gpt2",
        "tree",
        adamw,
        lambda d, s: adamw_args(d, transformer_shapes(*s((12, 768, 50257), (2, 8, 50)))),
        fifty_steps,
        donate=(0, 1, 2),
        steps=50,
    ),
    Workload(
        "adamw_580_leaves",
        "tree",
        adamw,
        lambda d, s: adamw_args(d, transformer_shapes(*s((48, 192, 1000), (3, 4, 10)))),
        fifty_steps,
        donate=(0, 1, 2),
        steps=50,
    ),
]
