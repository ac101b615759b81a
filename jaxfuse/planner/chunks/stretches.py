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
    # About the largest magnitude that each of those has had, after any step.
    peak_linear: Array
    peak_offset: Array
    peak_drift: Array


def identity(order: int, like: Array) -> Stretch:
    zero, one, none = jnp.zeros_like(like), jnp.ones_like(like), jnp.zeros_like(like.real)
    linear = [[one if i == j else zero for i in range(order)] for j in range(order)]
    return Stretch(linear, [zero] * order, [zero] * order, none + 1, none, none)


def with_error(
    linear: list[Vector], offset: Vector, peak_linear: Array, peak_offset: Array
) -> Stretch:
    """That of one chunk. Its error has no pattern that a mode of a user's system would share."""
    error = [jnp.full_like(x, _GOLDEN**n) for n, x in enumerate(offset)]
    return Stretch(linear, offset, error, peak_linear, peak_offset, jnp.zeros_like(peak_offset))


def starting_at(state: Vector) -> Stretch:
    none = jnp.zeros_like(state[0].real)
    return with_error([], state, none, none)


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
    reached = [then.peak_linear * _largest(column) for column in first.linear]
    return Stretch(
        [_product(then.linear, column) for column in first.linear],
        _product(then.linear, first.offset, then.offset),
        _product(then.linear, first.drift, then.drift),
        reduce(lax.max, reached, first.peak_linear),
        lax.max(first.peak_offset, then.peak_offset + then.peak_linear * _largest(first.offset)),
        lax.max(first.peak_drift, then.peak_drift + then.peak_linear * _largest(first.drift)),
    )


def scanned(start: Stretch, stretches: Stretch, fan_in: int) -> tuple[Vector, Stretch]:
    """The state before each of the stretches, and after all. No loop has over `fan_in` steps."""
    count, *lanes = stretches.peak_linear.shape
    if count <= fan_in:
        end, states = lax.scan(lambda now, x: (_composed(now, x), now.offset), start, stretches)
        return states, end
    groups, order = math.ceil(count / fan_in), len(start.offset)

    def grouped(x: Array, neutral: Array) -> Array:
        padding = [(0, groups * fan_in - count, 0), *[(0, 0, 0)] * len(lanes)]
        padded = lax.pad(x, neutral, padding) if count % fan_in else x
        return padded.reshape(groups, fan_in, *lanes).swapaxes(0, 1)

    def step(so_far: Stretch, then: Stretch) -> tuple[Stretch, list[Vector]]:
        return _composed(so_far, then), [*so_far.linear, so_far.offset]

    dtype = start.offset[0].dtype
    padded = jax.tree.map(grouped, stretches, identity(order, jnp.zeros((), dtype)))
    totals, before = lax.scan(step, identity(order, jnp.zeros((groups, *lanes), dtype)), padded)
    starts, end = scanned(start, totals, fan_in)
    states = _product(before[:-1], [x[None] for x in starts], before[-1])
    return [x.swapaxes(0, 1).reshape(-1, *lanes)[:count] for x in states], end


def is_trusted(end: Stretch, dtype: np.dtype) -> Array:
    """Whether the states that led to `end` are those of a loop in `dtype`, but for rounding.

    Not if that loop might overflow, nor after an infinity or a NaN, which the peaks keep.
    """
    info = jnp.finfo(dtype)
    is_bounded = end.peak_offset <= float(info.max) / _HEADROOM
    return jnp.all(is_bounded & (end.peak_drift <= _MOST_DRIFT[info.bits]))
