"""The chains that `cupy.fuse` can express: no bfloat16, no fp8 and no views."""

import cupy
import jax.numpy as jnp
import numpy as np
from cupyx.scipy.special import erf

from benchmarks.workloads import chains


def mish_residual(x, y):
    return x * cupy.tanh(cupy.logaddexp(x, 0)) + 0.5 * y


def hash32(x):
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return x ^ x >> 16


def black_scholes(spot, strike, years, rate, vol):
    spread = vol * cupy.sqrt(years)
    d1 = (cupy.log(spot / strike) + (rate + vol * vol / 2) * years) / spread
    n1, n2 = (0.5 + 0.5 * erf(d * 0.7071067811865476) for d in (d1, d1 - spread))
    discounted = strike * cupy.exp(-rate * years)
    return spot * n1 - discounted * n2, discounted * (1 - n2) - spot * (1 - n1)


def cross_spectrum(a, b):
    c = a * cupy.conj(b)
    return c / (cupy.abs(c) + 1e-6)


PORTS = {
    "mish_residual": mish_residual,
    "bit_mix_u8": chains.bit_mix,
    "hash32": hash32,
    "black_scholes": black_scholes,
    "cross_spectrum": cross_spectrum,
}


def reference(name):
    """The form that is checked: the fused one, whose dtypes could differ from the plain one's."""
    return cupy.fuse(PORTS[name])


def compiled(name):
    return "cupy.fuse", reference(name)


def from_jax(array):
    return cupy.asarray(np.asarray(array))


def to_jax(array):
    return jnp.asarray(array.get())


def resample(array, shape):
    picks = np.random.default_rng().integers(array.size, size=1 << 20)
    return cupy.resize(from_jax(np.asarray(array).reshape(-1)[picks]), shape)


def synchronize():
    cupy.cuda.Device().synchronize()


def release_memory():
    synchronize()
    cupy.get_default_memory_pool().free_all_blocks()
