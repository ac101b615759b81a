"""Symmetric eigenvalues and singular values by Jacobi rotations, for one matrix.

A step rotates each row of the first half with its partner in the second. Then the rows change
places like the players of a round-robin tournament, so that a sweep pairs every two of them. All
steps are so the same code, and index nothing at a computed place.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxfuse.planner.read.decompositions import householder
from jaxfuse.planner.read.decompositions.scaling import scale_of
from jaxfuse.planner.read.decompositions.sequences import sort

_MOST_SWEEPS = 30  # convergence is quadratic, and takes fewer than 10


class _Symmetric(NamedTuple):
    steps: Array
    diagonal: Array
    couplings: Array  # the rest of the matrix, of which only the part below the diagonal counts
    vectors: Array  # as rows


class _OneSided(NamedTuple):
    steps: Array
    quiet: Array  # steps since the last that found two rows not to be orthogonal
    rows: Array
    vectors: Array  # as rows


def eigh(matrix: Array, *, lower: bool, **_: object) -> list[Array]:
    """The eigenvectors as columns, and the eigenvalues in ascending order."""
    size, half, eps = len(matrix), len(matrix) // 2, jnp.finfo(matrix.dtype).eps
    top = _top(matrix, power=2)
    matrix, scale, is_finite = _normalized(jnp.tril(matrix if lower else matrix.T), top)

    def is_coupled(state: _Symmetric) -> Array:
        # Relative to its own row and column, so that small eigenvalues keep their digits too.
        bounds = abs(eps * state.diagonal)
        is_large = jnp.square(state.couplings) > bounds[:, None] * bounds
        return (is_large & _below_diagonal(size)).any() & (state.steps < _MOST_SWEEPS * size)

    def rotate(state: _Symmetric) -> _Symmetric:
        first, second, *idle = _halves(state.diagonal)
        between = _diagonal(state.couplings[half : 2 * half, :half])
        tangent, cosine = _rotation(first, second, between)
        diagonal = _reseated(first - tangent * between, second + tangent * between, *idle)
        left = jnp.where(_below_diagonal(size), jnp.where(_pairs(size), 0, state.couplings), 0)
        couplings = jnp.where(_below_diagonal(size), left, left.T)
        couplings = _rotated(_rotated(couplings, tangent, cosine).T, tangent, cosine)
        vectors = _rotated(state.vectors, tangent, cosine)
        return _Symmetric(state.steps + 1, diagonal, couplings, vectors)

    state = _Symmetric(_counter(scale), _diagonal(matrix), matrix, _identity(scale, size))
    if size > 1:
        state = lax.while_loop(is_coupled, rotate, state)
    values, vectors = sort(0, 1, state.diagonal, state.vectors)
    return [jnp.where(is_finite, x, jnp.nan) for x in (vectors.T, values / top * scale)]


def svd(matrix: Array, *, full_matrices: bool, compute_uv: bool, **_: object) -> list[Array]:
    """The singular values in descending order, then U and the transpose of V."""
    is_wide, top = matrix.shape[0] < matrix.shape[1], _top(matrix, power=4)
    rows, scale, is_finite = _normalized(matrix if is_wide else matrix.T, top)
    rows, vectors = _orthogonalized(rows, _identity(scale, len(rows)))
    keys, rows, vectors = sort(0, 1, -jnp.sqrt(_row_products(rows, rows)), rows, vectors)
    results = [-keys / top * scale]
    if compute_uv:
        # Dividing the rows by their lengths would give no basis if the rank is deficient.
        packed, taus = householder.geqrf(rows.T)
        basis = householder.columns_of_q(packed, taus, len(packed if full_matrices else taus))
        vectors = jnp.where(_diagonal(packed[: len(taus)])[:, None] < 0, -vectors, vectors)
        results += [vectors.T, basis.T] if is_wide else [basis, vectors]
    return [jnp.where(is_finite, x, jnp.nan) for x in results]


def _orthogonalized(rows: Array, vectors: Array) -> tuple[Array, Array]:
    """Rotates both alike, until the rows of the first are orthogonal."""
    size, length = rows.shape
    sweep, tolerance = size - 1 + size % 2, jnp.finfo(rows.dtype).eps * math.sqrt(length)

    def goes_on(state: _OneSided) -> Array:
        return (state.quiet < sweep) & (state.steps < _MOST_SWEEPS * size)

    def rotate(state: _OneSided) -> _OneSided:
        x, y, *_ = _halves(state.rows)
        first, second, between = _row_products(x, x), _row_products(y, y), _row_products(x, y)
        is_oblique = (jnp.square(between) > tolerance**2 * first * second).any()
        rotation = _rotation(first, second, between)
        rotated = _rotated(state.rows, *rotation), _rotated(state.vectors, *rotation)
        return _OneSided(state.steps + 1, jnp.where(is_oblique, 0, state.quiet + 1), *rotated)

    state = _OneSided(_counter(rows[0, 0]), _counter(rows[0, 0]), rows, vectors)
    if size > 1:
        state = lax.while_loop(goes_on, rotate, state)
    return state.rows, state.vectors


def _top(matrix: Array, power: int) -> float:
    """How large entries may be, if a power of the norm is to stay finite.

    The larger they are, the smaller the others can be before their powers vanish.
    """
    norm = 4 * math.sqrt(matrix.size)  # at most, of a matrix that `scale_of` has scaled
    return 2.0 ** math.floor((jnp.finfo(matrix.dtype).maxexp - 2) / power - math.log2(norm))


def _normalized(matrix: Array, top: float) -> tuple[Array, Array, Array]:
    """The matrix with its largest entry near `top`, about how large that was, and if finite."""
    largest = abs(matrix).max()
    scale = scale_of(largest)
    return matrix * (1 / scale) * top, scale, jnp.isfinite(largest)


def _rotation(first: Array, second: Array, between: Array) -> tuple[Array, Array]:
    """The tangent and cosine of the least angle that makes a symmetric 2 x 2 matrix diagonal."""
    gap = 0.5 * (second - first)
    radius = jnp.sqrt(gap * gap + between * between)
    tangent = jnp.where(radius > 0, between / (gap + jnp.copysign(radius, gap)), 0)
    return tangent, 1 / jnp.sqrt(1 + tangent * tangent)


def _rotated(rows: Array, tangent: Array, cosine: Array) -> Array:
    """With each pair rotated, and in the places of the next step."""
    x, y, *idle = _halves(rows)
    cosine, sine = cosine[:, None], (tangent * cosine)[:, None]
    return _reseated(cosine * x - sine * y, sine * x + cosine * y, *idle)


def _halves(rows: Array) -> list[Array]:
    """Of an odd number of rows, the last sits a step out, and comes third."""
    half = len(rows) // 2
    return [rows[:half], rows[half : 2 * half], *([rows[-1:]] if len(rows) % 2 else [])]


def _reseated(top: Array, bottom: Array, idle: Array | None = None) -> Array:
    """The rows move round a table: right along the top, and left along the bottom.

    The seat that sits out is at its left end. If there is none, the first row keeps its place.
    """
    if idle is not None:
        seats = [idle, top[:-1], bottom[1:], top[-1:], bottom[:1]]
    elif len(top) > 1:
        seats = [top[:1], bottom[:1], top[1:-1], bottom[1:], top[-1:]]
    else:
        seats = [top, bottom]
    return jnp.concatenate([rows for rows in seats if rows.size])


def _pairs(size: int) -> Array:
    """The entries below the diagonal that a step makes zero."""
    half = size // 2
    return lax.pad(lax.eq(*_indices(half)), False, [(half, size % 2, 0), (0, size - half, 0)])


def _below_diagonal(size: int) -> Array:
    return lax.gt(*_indices(size))


def _indices(size: int) -> list[Array]:
    return [lax.broadcasted_iota(jnp.int32, (size, size), d) for d in (0, 1)]


def _diagonal(square: Array) -> Array:
    return lax.slice(square.ravel(), [0], [square.size], [len(square) + 1])


def _row_products(x: Array, y: Array) -> Array:
    return lax.dot_general(x, y, (([1], [1]), ([0], [0])), lax.Precision.HIGHEST)


# Under `shard_map`, the state of a loop must vary over the devices from the start, as `like` does.


def _counter(like: Array) -> Array:
    return jnp.zeros_like(like, jnp.int32)


def _identity(like: Array, size: int) -> Array:
    return jnp.where(jnp.eye(size, dtype=bool), jnp.ones_like(like), jnp.zeros_like(like))
