"""What the stress programs share."""

import jax.numpy as jnp

from benchmarks.workloads.base import Workload

bf16, f16, f32 = jnp.bfloat16, jnp.float16, jnp.float32
i8, u8, i16, i32, u32 = jnp.int8, jnp.uint8, jnp.int16, jnp.int32, jnp.uint32
M = 1 << 20


class Programs(list):
    def add(self, make):
        """Registers a function whose arguments come from `make(draw)`, in one size only."""

        def register(fn):
            self.append(Workload(fn.__name__, "stress", fn, lambda draw, _: make(draw)))
            return fn

        return register


def normalize(x, axis=-1):
    return x / (jnp.linalg.norm(x, axis=axis, keepdims=True) + 1e-6)


def mask(d, p, *shape):
    return d.uniform(0, 1, *shape) < p


def pixels(d, *shape):
    return d.ints(256, *shape, dtype=u8)


def take(x, index, axis=-1):
    return jnp.take_along_axis(x, index, axis)


def window(x, size, mode="edge"):
    """The size * size shifted copies of x along its first two axes."""
    p = jnp.pad(x, [(size // 2, size // 2)] * 2 + [(0, 0)] * (x.ndim - 2), mode)
    return [p[i : i + x.shape[0], j : j + x.shape[1]] for i in range(size) for j in range(size)]
