"""Chains around a reduction of each row."""

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.workloads.base import (
    Workload,
    bf16,
    f32,
    normals,
    rows_and_weights,
    with_vjp,
)


def rms_norm(x, weight):
    h = x.astype(f32)
    return (h * lax.rsqrt(jnp.mean(h * h, -1, keepdims=True) + 1e-6) * weight).astype(x.dtype)


def residual_layer_norm(x, residual, weight, bias):
    h = (x + residual).astype(f32)
    return (jax.nn.standardize(h, axis=-1) * weight + bias).astype(x.dtype)


def softmax(x):
    return jax.nn.softmax(x.astype(f32), axis=-1).astype(x.dtype)


def cross_entropy(logits, labels):
    logp = jax.nn.log_softmax(logits.astype(f32))
    return -jnp.sum(jax.nn.one_hot(labels, logits.shape[-1]) * logp, axis=-1)


WORKLOADS = [
    Workload(
        "rms_norm",
        "row",
        rms_norm,
        lambda d, s: rows_and_weights(d, s, (32768, 4096), (6, 64), "x", "w"),
    ),
    Workload(
        "rms_norm_vjp",
        "row",
        rms_norm,
        lambda d, s: rows_and_weights(d, s, (32768, 4096), (6, 64), "x", "w", "x"),
        with_vjp,
        reread=(0,),
    ),
    Workload(
        "layer_norm",
        "row",
        residual_layer_norm,
        lambda d, s: rows_and_weights(d, s, (131072, 768), (6, 48), "x", "x", "w", "w"),
    ),
    Workload(
        "layer_norm_vjp",
        "row",
        residual_layer_norm,
        lambda d, s: rows_and_weights(d, s, (131072, 768), (6, 48), "x", "x", "w", "w", "x"),
        with_vjp,
        reread=(0, 1),
    ),
    Workload("softmax_4k", "row", softmax, normals(1, bf16, (32768, 4096), (6, 64))),
    Workload("softmax_128k", "row", softmax, normals(1, bf16, (2048, 131072), (2, 3000))),
    Workload(
        "cross_entropy_grad",
        "row",
        cross_entropy,
        lambda d, s: (
            d.normal(*s((8192, 50257), (6, 101)), dtype=bf16),
            d.ints(s(50257, 101), s(8192, 6)),
        ),
        lambda f: jax.value_and_grad(lambda logits, labels: f(logits, labels).mean()),
        reread=(0,),
    ),
]
