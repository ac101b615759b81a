"""What a stretch of steps does to the state, and a scan of such maps in a few levels.

Matrices are lists of arrays over the chunks and the lanes, so that all work is elementwise. That
takes many operations, which `lax` traces several times as fast as `jnp`.
"""

import math
from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Vector = list[Array]

_HEADROOM = 2.0**32  # under the largest float, for what a step computes on the way to its state
# How far the steps may amplify the errors of float64, by the bits of the state's own floats.
_MOST_DRIFT = {32: 2.0**32, 64: 2.0**24}
_GOLDEN = (math.sqrt(5) - 1) / 2


class Stretch(NamedTuple):
    """Takes `h` to `linear @ h + offset`. With no columns in `linear` it is a state, `offset`.

    `drift` is what has become of an error of about 1 that each chunk has left in the state. It so
    finds growth wherever that begins, where a product of the chunks' norms would take any
    resonance for growth, and the norm of their product would miss all that follows a zero.
    """

    linear: list[Vector]
    offset: Vector
    drift: Vector


class Peaks(NamedTuple):
    """About the largest magnitudes that a chunk's map has had, after any of its steps."""

    linear: Array
    offset: Array


def identity(order: int, like: Array) -> Stretch:
    zero, one = jnp.zeros_like(like), jnp.ones_like(like)
    linear = [[one if i == j else zero for i in range(order)] for j in range(order)]
    return Stretch(linear, [zero] * order, [zero] * order)


def with_error(linear: list[Vector], offset: Vector) -> Stretch:
    """That of one chunk. Its error has no pattern that a mode of a user's system would share."""
    return Stretch(linear, offset, [jnp.full_like(x, _GOLDEN**n) for n, x in enumerate(offset)])


def parts(x: Array) -> list[Array]:
    return [lax.real(x), lax.imag(x)] if jnp.iscomplexobj(x) else [x]


def magnitudes(values: Iterable[Array]) -> list[Array]:
    return [lax.abs(part) for x in values for part in parts(x)]


def _largest(values: Iterable[Array]) -> Array:
    return reduce(lax.max, magnitudes(values))


def _product(linear: list[Vector], vector: Vector, *added: Vector) -> Vector:
    terms = (
        [lax.mul(entry, x) for entry in column] for column, x in zip(linear, vector, strict=True)
    )
    return [reduce(lax.add, row) for row in zip(*added, *terms, strict=True)]


def _composed(first: Stretch, then: Stretch) -> Stretch:
    return Stretch(
        [_product(then.linear, column) for column in first.linear],
        _product(then.linear, first.offset, then.offset),
        _product(then.linear, first.drift, then.drift),
    )


def scanned(start: Stretch, stretches: Stretch, fan_in: int) -> tuple[Stretch, Stretch]:
    """The state before each of the stretches, and after all. No loop has over `fan_in` steps."""
    step = lambda so_far, then: (_composed(so_far, then), so_far)
    count, *lanes = stretches.offset[0].shape
    if count <= fan_in:
        end, states = lax.scan(step, start, stretches)
        return states, end
    groups, order = math.ceil(count / fan_in), len(start.offset)

    def grouped(x: Array, neutral: Array) -> Array:
        padding = [(0, groups * fan_in - count, 0), *[(0, 0, 0)] * len(lanes)]
        padded = lax.pad(x, neutral, padding) if count % fan_in else x
        return padded.reshape(groups, fan_in, *lanes).swapaxes(0, 1)

    dtype = start.offset[0].dtype
    padded = jax.tree.map(grouped, stretches, identity(order, jnp.zeros((), dtype)))
    totals, before = lax.scan(step, identity(order, jnp.zeros((groups, *lanes), dtype)), padded)
    starts, end = scanned(start, totals, fan_in)
    states = _composed(jax.tree.map(lambda x: x[None], starts), before)
    return jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(-1, *lanes)[:count], states), end


def is_trusted(starts: Stretch, peaks: Peaks, dtype: np.dtype) -> Array:
    """Whether the chunks' starts are the states of a loop in `dtype`, but for rounding.

    Not if that loop might overflow, nor after an infinity or a NaN, which fail any bound.
    """
    info = jnp.finfo(dtype)
    state = peaks.linear * _largest(starts.offset) + peaks.offset
    drift = peaks.linear * _largest(starts.drift)
    return jnp.all((state <= float(info.max) / _HEADROOM) & (drift <= _MOST_DRIFT[info.bits]))
