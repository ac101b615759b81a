"""Linear attention, and a state-space layer."""

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.workloads.base import f32
from benchmarks.workloads.programs.common import program


def linear_attention_head(q, k, v, w, beta):
    def step(S, t):
        q, k, v, w = t
        S = w[:, None] * S + jnp.outer(k, v)
        return S, q @ S

    return lax.scan(step, jnp.zeros((k.shape[-1], v.shape[-1])), (q, k, v, w))[1]


def deltanet_head(q, k, v, w, beta):
    def step(S, t):
        q, k, v, beta = t
        S = S + jnp.outer(k, beta * (v - k @ S))
        return S, q @ S

    k = k / jnp.linalg.norm(k, axis=-1, keepdims=True)
    return lax.scan(step, jnp.zeros((k.shape[-1], v.shape[-1])), (q, k, v, beta))[1]


def heads(name, head, grad, flat=False):
    forward = jax.vmap(head) if flat else jax.vmap(jax.vmap(head))

    def train(*xs):
        return jax.value_and_grad(lambda xs: jnp.mean(forward(*xs) ** 2))(xs)

    def make(d, s):
        shape = s((48, 512, 64), (2, 5, 64)) if flat else s((4, 12, 512, 64), (1, 2, 5, 64))
        q, k, v = (d.normal(*shape) / 8 for _ in range(3))
        return q, k, v, d.uniform(0.9, 1, *shape), d.uniform(0, 1, *shape[:-1])

    return program(f"{name}_{'grad' if grad else 'fwd'}", train if grad else forward, make)


def squared_loss_grad(block):
    def fn(p, *xs):
        return jax.value_and_grad(lambda p: jnp.mean(block(p, *xs).astype(f32) ** 2))(p)

    return fn


def s5_layer(p, u):
    lam = -jnp.exp(p["log_re"]) + 1j * p["im"]
    lam_bar = jnp.exp(lam * jnp.exp(p["log_dt"]))
    B_bar = ((lam_bar - 1) / lam)[:, None] * (p["B"][0] + 1j * p["B"][1])
    C = p["C"][0] + 1j * p["C"][1]

    def one(u):
        elements = lam_bar * jnp.ones((u.shape[0], lam.shape[0])), jax.vmap(lambda x: B_bar @ x)(u)
        _, xs = lax.associative_scan(lambda a, b: (b[0] * a[0], b[0] * a[1] + b[1]), elements)
        return jax.vmap(lambda x: 2 * (C @ x).real)(xs) + p["D"] * u

    return jax.nn.gelu(jax.vmap(one)(u))


def s5_args(d, s):
    batch, time, width, n = s((32, 2048, 128, 128), (2, 8, 4, 6))
    p = {
        "log_re": d.uniform(-1, 0, n),
        "im": d.uniform(0, 10, n),
        "log_dt": d.uniform(-5, -2, n),
        "B": d.normal(2, n, width) / width**0.5,
        "C": d.normal(2, width, n) / n**0.5,
        "D": d.normal(width),
    }
    return p, d.normal(batch, time, width)


PROGRAMS = [
    heads("deltanet", deltanet_head, grad=False),
    heads("gla", linear_attention_head, grad=True),
    heads("gla_flat", linear_attention_head, grad=True, flat=True),
    program("s5_assoc_grad", squared_loss_grad(s5_layer), s5_args),
]
