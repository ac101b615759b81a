"""Scaling that keeps squares from overflowing or vanishing."""

import jax.numpy as jnp
from jax import Array, lax


def scale_of(largest: Array) -> Array:
    """A power of two near a magnitude, with a normal reciprocal. It scales without rounding."""
    info = jnp.finfo(largest.dtype)
    bits = lax.bitcast_convert_type(largest, f"int{info.bits}")
    power = lax.bitcast_convert_type(bits & -(1 << info.nmant), largest.dtype)
    return jnp.clip(power, info.tiny, 1 / info.tiny)
