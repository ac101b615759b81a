"""What the programs of several fields share."""

import jax
import jax.numpy as jnp
from jax import random

from benchmarks.workloads.base import Workload


def program(name, fn, make, needs=(), flips=False):
    return Workload(name, "programs", fn, make, needs=needs, flips=flips)


def exact(fn):
    """Filters and solvers need float32 products, not TF32."""

    def wrapped(*args):
        with jax.default_matmul_precision("highest"):
            return fn(*args)

    wrapped.__name__ = fn.__name__
    return wrapped


def keys(d, n):
    return random.split(d.key(), n)


def dense(d, *shape):
    return d.normal(*shape) * shape[-2] ** -0.5


def laplacian(u):
    return jnp.roll(u, 1, 0) + jnp.roll(u, -1, 0) + jnp.roll(u, 1, 1) + jnp.roll(u, -1, 1) - 4 * u
