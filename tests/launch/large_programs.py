"""Random programs at the sizes where the heuristics change their minds. Nothing is allocated."""

import math
from random import Random

import jax
import jax.numpy as jnp
from jax import lax

DTYPES = ["int8", "uint8", "bfloat16", "float32", "float32", "int32", "float64", "complex128"]


def _rows(x, axes):
    return x - x.sum(axes, keepdims=True, dtype=x.dtype)


def _two_passes(x, axes):
    return _rows(_rows(x, axes) * x, axes)


def _totals(x, axes):
    return [(x * n).sum(axes) for n in (1, 2, 3)]


def _rows_and_columns(x, _):
    centred = _rows(x, -1)
    return centred, (centred * x).sum(range(x.ndim - 1), dtype=x.dtype)


def _broadcast(x, axes):
    return x * x[tuple(slice(1) if d in axes else slice(None) for d in range(x.ndim))] + 1


def _transposed(x, axes):
    return jnp.moveaxis(x, axes[0], -1) * 2


def _views(x, axes):
    return (jnp.flip(x, axes) + jnp.pad(x, 1)[(slice(2, None),) * x.ndim]).ravel()[::3]


def _outer(x, _):
    return (x[..., None] * jnp.arange(1031).astype(x.dtype)).sum(-1, dtype=x.dtype)


def _pairs(x, axes):
    few = x[tuple(slice(12) if d == 0 else slice(None) for d in range(x.ndim))]
    return (x[:, None] * few).sum([d + 1 for d in axes], dtype=x.dtype)


def _scan(x, axes):
    xs = jnp.moveaxis(x, axes[0], 0)
    return jnp.moveaxis(lax.scan(lambda s, x: (s * x + 1,) * 2, xs[0], xs)[1], 0, axes[0])


def _scan_with_row(x, _):
    def step(state, x):
        state = state * x + 1
        return state, state.sum(range(state.ndim)[-1:], dtype=x.dtype)

    return lax.scan(step, x[0], x)[1]


def _scan_then_sums(x, axes):
    state, _ = lax.scan(lambda s, x: (s * x + 1, None), x[0], x)
    return state, state.sum([d - 1 for d in axes if d], dtype=x.dtype)


def _countdown(x):
    return lax.while_loop(lambda s: s[0] > 0, lambda s: (s[0] - 3, s[1] + 1), (x.real, x))[1]


def _while_beside_scan(x, axes):
    return _scan(jnp.vectorize(_countdown)(x), axes)


def _while_in_scan(x, _):
    def step(state, x):
        state = jnp.vectorize(_countdown)(state - x)
        return state, state.sum(range(state.ndim)[-1:], dtype=x.dtype)

    return lax.scan(step, x[0], x)[1]


def _while_with_row(x, _):
    def one(row):
        return lax.while_loop(lambda s: s.sum().real > 0, lambda s: s - 1, row)

    return jnp.vectorize(one, signature="(n)->(n)")(x)


REDUCTIONS = [_rows, _two_passes, _totals, _rows_and_columns, _outer, _pairs]
MAPS = [_broadcast, _transposed, _views]
SCANS = [_scan, _scan_with_row, _scan_then_sums]
WHILES = [_while_beside_scan, _while_in_scan, _while_with_row]


def _extent(rng, most):
    """Short, or on or next to a multiple of a power of two, or anything."""
    any_extent = round(most ** rng.random())
    power = 1 << any_extent.bit_length() - 1
    near = rng.choice([power, power - 1, power + 1, 3 * power // 2, power - power // 1024])
    return max(1, min(most, rng.choice([rng.randint(2, 17), near, near, any_extent])))


def _shape(rng, size):
    shape = []
    for _ in range(rng.choice([0, 1, 1, 1, 2, 2, 3])):
        shape.append(_extent(rng, size // math.prod(shape)))
    shape.append(size // math.prod(shape))
    rng.shuffle(shape)
    return tuple(shape)


def program(seed, largest=1 << 34):
    """A function of one or more independent parts, and its arguments' types. It needs x64."""
    rng, parts, arguments = Random(seed), [], []
    for _ in range(rng.choice([1, 1, 2, 3])):
        edge = (1 << rng.choice([30, 31, 32])) - rng.choice([0, 1, 1 << 14, 1 << 20])
        size = edge if rng.random() < 0.25 and edge <= largest else _extent(rng, largest)
        shape = _shape(rng, size)
        axes = sorted(rng.sample(range(len(shape)), rng.randint(1, len(shape))))
        parts.append((rng.choice(2 * REDUCTIONS + MAPS + SCANS + WHILES), tuple(axes)))
        arguments.append(jax.ShapeDtypeStruct(shape, jnp.dtype(rng.choice(DTYPES))))

    def function(*xs):
        return [part(x, axes) for (part, axes), x in zip(parts, xs, strict=True)]

    return function, arguments
