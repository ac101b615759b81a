"""QR by Householder reflections, for one matrix, with LAPACK's signs and storage.

Reflector `k` is `I - taus[k] * outer(v, v)`, where `v` is 1 at `k`, and below that column `k` of
the packed matrix. On and above its diagonal, that matrix holds R.
"""

from collections.abc import Iterable

import jax.numpy as jnp
from jax import Array, lax

from jaxfuse.planner.read.decompositions.scaling import scale_of


def geqrf(matrix: Array) -> list[Array]:
    height, width = matrix.shape
    rest, taus = matrix, []
    columns: list[Array] = []
    rows: list[Array] = []  # of R, less the diagonal, and padded to the full width
    for k in range(min(height, width)):
        diagonal, tail, tau = _reflector(rest[:, 0])
        columns.append(_padded(jnp.concatenate([diagonal[None], tail]), k))
        taus.append(tau[None])
        if k + 1 < width:
            rest = _reflected(rest[:, 1:], tail, tau)
            rows.append(_padded(rest[0], k + 1))
            rest = rest[1:]
    packed = _padded_to(jnp.stack(columns, 1), matrix.shape)
    if rows:
        is_lower = jnp.tri(height, width, dtype=bool)
        packed = jnp.where(is_lower, packed, _padded_to(jnp.stack(rows), matrix.shape))
    # Under `vmap`, `stack` cannot join a constant, like the last of these, to sharded arrays.
    return [packed, jnp.concatenate(taus)]


def ormqr(packed: Array, taus: Array, c: Array, *, left: bool, transpose: bool) -> list[Array]:
    """The product of `c` with Q or its transpose."""
    order = range(len(taus))[:: 1 if left == transpose else -1]
    result = _reflected_by(packed, taus, order, c if left else c.T)
    return [result if left else result.T]


def product(packed: Array, taus: Array) -> list[Array]:
    """As many columns of Q as `packed` has."""
    return [columns_of_q(packed, taus, packed.shape[1])]


def qr(matrix: Array, *, full_matrices: bool, **_: object) -> list[Array]:
    packed, taus = geqrf(matrix)
    inner = len(matrix) if full_matrices else len(taus)
    return [columns_of_q(packed, taus, inner), jnp.triu(packed[:inner])]


def columns_of_q(packed: Array, taus: Array, count: int) -> Array:
    """Backwards, since reflector `k` then changes only the block from row and column `k` on."""
    height, done = len(packed), len(taus)
    block = jnp.eye(height - done, count - done, dtype=packed.dtype)
    for k in reversed(range(done)):
        corner = jnp.eye(height - k, count - k, dtype=packed.dtype)
        if block.size:
            is_inner = _padded(jnp.ones(block.shape, bool), 1)
            corner = jnp.where(is_inner, _padded(block, 1), corner)
        block = _reflected(corner, packed[k + 1 :, k], taus[k])
    return block


def _reflector(x: Array) -> tuple[Array, Array, Array]:
    """What is left of `x` in its first place, the rest of `v`, and `tau`."""
    if len(x) == 1:
        return x[0], x[1:], jnp.zeros_like(x[0])
    largest = abs(x[1:]).max()
    scale = scale_of(jnp.maximum(largest, abs(x[0])))
    scaled = x * (1 / scale)
    beta = -jnp.copysign(jnp.sqrt(_dot(scaled, scaled)), x[0])
    gap, is_done = scaled[0] - beta, largest == 0
    return (
        jnp.where(is_done, x[0], beta * scale),
        scaled[1:] * jnp.where(is_done, 1, 1 / gap),
        jnp.where(is_done, 0, -gap / beta),
    )


def _reflected(block: Array, tail: Array, tau: Array) -> Array:
    if not tail.size:
        return block - tau * block
    top, below = block[:1], block[1:]
    weights = tau * (top + _dot(tail, below))
    return jnp.concatenate([top - weights, below - tail[:, None] * weights])


def _reflected_by(packed: Array, taus: Array, order: Iterable[int], c: Array) -> Array:
    for k in order:
        changed = _reflected(c[k:], packed[k + 1 :, k], taus[k])
        c = jnp.concatenate([c[:k], changed]) if k else changed
    return c


def _dot(x: Array, y: Array) -> Array:
    return jnp.dot(x, y, precision=lax.Precision.HIGHEST)


def _padded(x: Array, before: int) -> Array:
    return lax.pad(x, x.dtype.type(0), [(before, 0, 0)] * x.ndim)


def _padded_to(x: Array, shape: tuple[int, ...]) -> Array:
    return lax.pad(x, x.dtype.type(0), [(0, n - m, 0) for m, n in zip(x.shape, shape, strict=True)])
