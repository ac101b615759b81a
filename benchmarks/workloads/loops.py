"""Loops whose lanes are independent."""

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.workloads.base import (
    SHORT,
    Workload,
    bf16,
    complex_points,
    f32,
    normals,
    rows_and_weights,
    with_vjp,
)


def linear_recurrence(a, x):
    def step(h, ax):
        h = ax[0] * h + ax[1]
        return h, h

    return lax.scan(step, jnp.zeros_like(x[0]), (a, x))[1]


def gated_recurrence(x, gate, decay):
    """Batch-major bf16 sequences, a float32 state."""

    def step(h, xg):
        a = jnp.exp(-8 * jax.nn.softplus(decay) * jax.nn.sigmoid(xg[1].astype(f32)))
        h = a * h + jnp.sqrt(1 - a * a) * xg[0]
        return h, h.astype(bf16)

    start = jnp.zeros((x.shape[0], x.shape[2]), f32)
    return lax.scan(step, start, (x.swapaxes(0, 1), gate.swapaxes(0, 1)))[1].swapaxes(0, 1)


@jax.custom_jvp
def spike(v):
    return (v > 0).astype(v.dtype)


@spike.defjvp
def _surrogate(primals, tangents):
    return spike(primals[0]), tangents[0] / (1 + 10 * jnp.abs(primals[0])) ** 2


def lif(current, leak):
    def step(v, i):
        v = leak * v + i
        fired = spike(v - 1)
        return v - fired, fired

    return lax.scan(step, jnp.zeros_like(current[0]), current)[1]


def gae(reward, value, done):
    def step(carry, rvd):
        advantage, next_value = carry
        r, v, d = rvd
        alive = 0.99 * (1 - d.astype(f32))
        advantage = r + alive * next_value - v + 0.95 * alive * advantage
        return (advantage, v), advantage

    zero = jnp.zeros_like(value[0])
    return lax.scan(step, (zero, zero), (reward, value, done), reverse=True)[1]


def biquad(signal):
    def step(z, x):
        y = 0.2 * x + z[0]
        return (0.4 * x + 0.37 * y + z[1], 0.2 * x - 0.2 * y), y

    return lax.scan(step, (jnp.float32(0), jnp.float32(0)), signal)[1]


def mandelbrot(c):
    def step(s):
        return s[0] * s[0] + c, s[1] + 1

    def inside(s):
        return (s[0].real ** 2 + s[0].imag ** 2 < 4) & (s[1] < 256)

    return lax.while_loop(inside, step, (jnp.zeros_like(c), jnp.int32(0)))[1]


def kepler(mean_anomaly, ecc):
    def newton(_, e):
        return e - (e - ecc * jnp.sin(e) - mean_anomaly) / (1 - ecc * jnp.cos(e))

    return lax.fori_loop(0, 20, newton, mean_anomaly)


def lorenz_rk4(y0, rho):
    def rate(y):
        return jnp.array(
            [10 * (y[1] - y[0]), y[0] * (rho - y[2]) - y[1], y[0] * y[1] - 8 / 3 * y[2]]
        )

    def step(y, _):
        h = 1e-3
        k1 = rate(y)
        k2 = rate(y + h / 2 * k1)
        k3 = rate(y + h / 2 * k2)
        return y + h / 6 * (k1 + 2 * k2 + 2 * k3 + rate(y + h * k3)), None

    return lax.scan(step, y0, length=1000)[0]


def asian_option(key, spot):
    def step(carry, key):
        price, total = carry
        price = price * jnp.exp(1e-4 + 0.0126 * jax.random.normal(key, spot.shape))
        return (price, total + price), None

    (_, total), _ = lax.scan(step, (spot, jnp.zeros_like(spot)), jax.random.split(key, 252))
    return jnp.maximum(total / 252 - 100, 0)


def selective_scan(x, dt, b, c, a):
    """x, dt: [time, batch, channel]; b, c: [time, batch, state]; a: [channel, state]."""

    def step(h, inputs):
        x, dt, b, c = inputs
        h = jnp.exp(dt[..., None] * a) * h + (dt * x)[..., None] * b[:, None, :]
        return h, jnp.sum(h * c[:, None, :], axis=-1)

    return lax.scan(step, jnp.zeros((x.shape[1], *a.shape), f32), (x, dt, b, c))[1]


def _lif_args(d, s, extra=0):
    shape = s((1000, 64, 512), (20, 3, 8))
    return (
        d.uniform(0, 0.5, *shape),
        d.uniform(0.8, 0.95, shape[-1]),
        *(d.normal(*shape) for _ in range(extra)),
    )


def _recurrence_args(d, s, extra=0):
    shape = s((4096, 16384), (33, 40))
    return d.uniform(0.5, 1, *shape), *(d.normal(*shape) for _ in range(1 + extra))


def _selective_args(d, s):
    time, batch, channel = s((2048, 8, 1536), (9, 2, 12))
    return (
        d.normal(time, batch, channel), d.uniform(0.001, 0.1, time, batch, channel),
        d.normal(time, batch, 16), d.normal(time, batch, 16), d.uniform(-4, -0.5, channel, 16),
    )  # fmt: skip


WORKLOADS = [
    Workload("linear_recurrence", "loop", linear_recurrence, _recurrence_args),
    Workload(
        "linear_recurrence_vjp",
        "loop",
        linear_recurrence,
        lambda d, s: _recurrence_args(d, s, 1),
        with_vjp,
        reread=(0, 1),
    ),
    Workload(
        "gated_recurrence",
        "loop",
        gated_recurrence,
        lambda d, s: rows_and_weights(d, s, (8, 4096, 2560), (2, 17, 8), "x", "x", "w"),
    ),
    Workload("lif", "loop", lif, _lif_args),
    Workload("lif_vjp", "loop", lif, lambda d, s: _lif_args(d, s, 1), with_vjp, reread=(0,)),
    Workload(
        "gae",
        "loop",
        gae,
        lambda d, s: (
            *normals(2, f32, (1024, 4096), (16, 10))(d, s),
            d.uniform(0, 1, *s((1024, 4096), (16, 10))) < 0.02,
        ),
    ),
    Workload("biquad", "loop", biquad, normals(1, f32, (1024, 16000), (3, 50)), jax.vmap),
    Workload(
        "mandelbrot",
        "loop",
        mandelbrot,
        lambda d, s: (complex_points(d, s(1 << 22, 100)),),
        jax.vmap,
    ),
    Workload(
        "kepler",
        "loop",
        kepler,
        lambda d, s: (d.uniform(0, 6.28, s(1 << 22, SHORT)), d.uniform(0, 0.7, s(1 << 22, SHORT))),
    ),
    Workload(
        "lorenz_rk4",
        "loop",
        lorenz_rk4,
        lambda d, s: (d.normal(s(1 << 18, 5), 3), d.uniform(0, 21, s(1 << 18, 5))),
        jax.vmap,
    ),
    Workload(
        "asian_option",
        "loop",
        asian_option,
        lambda d, s: (d.key(), d.uniform(90, 110, s(1 << 18, 20))),
    ),
    Workload("selective_scan", "loop", selective_scan, _selective_args),
]
