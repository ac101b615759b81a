"""Elementwise chains, with views, broadcasts and random numbers."""

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.workloads.base import (
    LONG,
    SHORT,
    Workload,
    bf16,
    complex_points,
    f32,
    normals,
    with_vjp,
)


def bias_gelu(x, bias):
    return jax.nn.gelu(x + bias)


def swiglu(x):
    gate, up = jnp.split(x, 2, axis=-1)
    return jax.nn.silu(gate) * up


def mish_residual(x, y):
    return x * jnp.tanh(jax.nn.softplus(x)) + 0.5 * y


def channel_affine(x, scale, shift):
    return jax.nn.relu(x * scale[:, None, None] + shift[:, None, None])


def image_normalize(pixels, mean, std):
    return ((pixels.astype(f32) / 255 - mean) / std).astype(bf16)


def bit_mix(a, b):
    return ((a ^ b) >> 3 | (a & b) << 2) + (a | 17)


def hash32(x):
    x = (x ^ x >> 16) * jnp.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * jnp.uint32(0xC2B2AE35)
    return x ^ x >> 16


def black_scholes(spot, strike, years, rate, vol):
    spread = vol * jnp.sqrt(years)
    d1 = (jnp.log(spot / strike) + (rate + vol * vol / 2) * years) / spread
    n1, n2 = (0.5 + 0.5 * lax.erf(d * 0.7071067811865476) for d in (d1, d1 - spread))
    discounted = strike * jnp.exp(-rate * years)
    return spot * n1 - discounted * n2, discounted * (1 - n2) - spot * (1 - n1)


def cross_spectrum(a, b):
    c = a * jnp.conj(b)
    return c / (jnp.abs(c) + 1e-6)


def rope(x, cos, sin):
    a, b = jnp.split(x, 2, axis=-1)
    cos, sin = cos[:, None, :], sin[:, None, :]
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)


def dropout_residual(key, x, residual):
    keep = jax.random.bernoulli(key, 0.9, x.shape)
    return jnp.where(keep, x / 0.9, 0) + residual


def haversine(lat1, lon1, lat2, lon2):
    lat1, lon1 = lat1[:, None], lon1[:, None]
    h = jnp.sin((lat2 - lat1) / 2) ** 2
    h += jnp.cos(lat1) * jnp.cos(lat2) * jnp.sin((lon2 - lon1) / 2) ** 2
    return 12742.0 * jnp.arcsin(jnp.sqrt(jnp.minimum(h, 1.0)))


def symmetrize(x, y):
    return jnp.tanh(x + y.T)


def quantize_fp8(x, scale):
    return jnp.clip(x.astype(f32) * scale, -448, 448).astype(jnp.float8_e4m3fn)


def diffusion_step(u):
    p = jnp.pad(u, 1)
    return (
        u
        + 0.1 * (p[2:, 1:-1] + p[:-2, 1:-1] + p[1:-1, 2:] + p[1:-1, :-2] - 4 * u)
        + u * (1 - u * u) * 0.01
    )


WORKLOADS = [
    Workload(
        "bias_gelu",
        "chain",
        bias_gelu,
        lambda d, s: (
            d.normal(*s((32768, 4096), (6, 64)), dtype=bf16),
            d.normal(s(4096, 64), dtype=bf16),
        ),
    ),
    Workload(
        "bias_gelu_odd",
        "chain",
        bias_gelu,
        lambda d, s: (
            d.normal(*s((32767, 4099), (7, 67)), dtype=bf16),
            d.normal(s(4099, 67), dtype=bf16),
        ),
    ),
    Workload("swiglu", "chain", swiglu, normals(1, bf16, (16384, 16384), (6, 64))),
    Workload(
        "swiglu_vjp",
        "chain",
        swiglu,
        lambda d, s: (
            d.normal(*s((16384, 16384), (6, 64)), dtype=bf16),
            d.normal(*s((16384, 8192), (6, 32)), dtype=bf16),
        ),
        with_vjp,
        reread=(0,),
    ),
    Workload("mish_residual", "chain", mish_residual, normals(2, f32, (LONG,), (SHORT,))),
    Workload(
        "mish_residual_vjp",
        "chain",
        mish_residual,
        normals(3, bf16, (LONG,), (SHORT,)),
        with_vjp,
        reread=(0,),
    ),
    Workload(
        "channel_affine",
        "chain",
        channel_affine,
        lambda d, s: (
            d.normal(*s((2048, 512, 7, 7), (2, 5, 7, 7)), dtype=bf16),
            *(d.normal(s(512, 5), dtype=bf16) for _ in range(2)),
        ),
    ),
    Workload(
        "image_normalize",
        "chain",
        image_normalize,
        lambda d, s: (
            d.ints(256, *s((1024, 224, 224, 3), (2, 9, 9, 3)), dtype=jnp.uint8),
            d.uniform(0.4, 0.5, 3),
            d.uniform(0.2, 0.3, 3),
        ),
    ),
    Workload(
        "bit_mix_u8",
        "chain",
        bit_mix,
        lambda d, s: tuple(d.ints(256, s(4 * LONG, SHORT), dtype=jnp.uint8) for _ in range(2)),
    ),
    Workload(
        "hash32",
        "chain",
        hash32,
        lambda d, s: (d.ints(2**31 - 1, s(LONG + 1, SHORT + 1), dtype=jnp.uint32),),
    ),
    Workload(
        "black_scholes",
        "chain",
        black_scholes,
        lambda d, s: tuple(
            d.uniform(lo, hi, s(LONG // 2, SHORT))
            for lo, hi in ((50, 150), (50, 150), (0.1, 5), (0, 0.1), (0.1, 0.6))
        ),
    ),
    Workload(
        "cross_spectrum",
        "chain",
        cross_spectrum,
        lambda d, s: tuple(complex_points(d, s(LONG // 2, SHORT)) for _ in range(2)),
    ),
    Workload(
        "rope",
        "chain",
        rope,
        lambda d, s: (
            d.normal(*s((8, 4096, 32, 128), (2, 5, 3, 16)), dtype=bf16),
            *(d.normal(*s((4096, 64), (5, 8)), dtype=bf16) for _ in range(2)),
        ),
    ),
    Workload(
        "dropout_residual",
        "chain",
        dropout_residual,
        lambda d, s: (d.key(), *normals(2, bf16, (16384, 4096), (6, 64))(d, s)),
    ),
    Workload(
        "haversine",
        "chain",
        haversine,
        lambda d, s: tuple(d.uniform(-1.5, 1.5, s(8192, 31)) for _ in range(4)),
    ),
    Workload("symmetrize", "chain", symmetrize, normals(2, f32, (8192, 8192), (37, 37))),
    Workload(
        "quantize_fp8",
        "chain",
        quantize_fp8,
        lambda d, s: (
            d.normal(*s((32768, 4096), (6, 64)), dtype=bf16),
            d.uniform(50, 200, s(32768, 6), 1),
        ),
    ),
    Workload("diffusion_step", "chain", diffusion_step, normals(1, f32, (8192, 8192), (19, 23))),
]
