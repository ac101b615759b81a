"""Gaussian elimination and substitution, for one matrix.

Each step works on the block that is left, and never masks a whole matrix: zero times infinity would
put NaNs where LAPACK has none.
"""

from functools import partial

import jax.numpy as jnp
from jax import Array, lax

Row = tuple[Array, ...]


def lu(matrix: Array) -> list[Array]:
    """With partial pivoting: the factors, the pivots and the permutation."""
    height, width = matrix.shape
    rest, numbers = matrix, lax.iota(jnp.int32, height)
    rows, pivots, permutation = [], [], []
    for k in range(min(height, width)):
        pivot = _first_largest(abs(rest[:, k]))
        row, rest = _swapped_out(rest, pivot)
        number, numbers = _swapped_out(numbers, pivot)
        rows.append(row[None])
        pivots.append(k + pivot[None])
        permutation.append(number[None])
        if len(rest):
            factors = rest[:, k : k + 1] / jnp.where(row[k] == 0, 1, row[k])
            trailing = [rest[:, k + 1 :] - factors * row[k + 1 :]] if k + 1 < width else []
            rest = jnp.concatenate([*([rest[:, :k]] if k else []), factors, *trailing], 1)
    return [_joined(*rows, rest), _joined(*pivots), _joined(*permutation, numbers)]


def pivots_to_permutation(pivots: Array, *, permutation_size: int) -> list[Array]:
    places = permutation = lax.iota(jnp.int32, permutation_size)
    for k, pivot in enumerate(jnp.unstack(pivots)):
        is_pivot = places == pivot
        chosen = jnp.where(is_pivot, permutation, 0).sum(dtype=jnp.int32)
        swapped = jnp.where(places == k, chosen, jnp.where(is_pivot, permutation[k], permutation))
        permutation = jnp.where(is_pivot.any(), swapped, permutation)
    return [permutation]


def cholesky(matrix: Array) -> list[Array]:
    """The lower factor, or NaNs if the matrix is not positive definite."""
    rest, columns = matrix, []
    for k in range(len(matrix)):
        root = jnp.sqrt(rest[:1, 0])
        column = root
        if len(rest) > 1:
            below = rest[1:, 0] / root
            column, rest = jnp.concatenate([root, below]), rest[1:, 1:] - below[:, None] * below
        columns.append(lax.pad(column, column.dtype.type(0), [(k, 0, 0)]))
    is_definite = root > 0  # an earlier failure has made this a NaN
    return [jnp.tril(jnp.where(is_definite, jnp.stack(columns, 1), jnp.nan))]


def triangular_solve(
    a: Array,
    b: Array,
    *,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    conjugate_a: bool,  # means nothing for real numbers
    unit_diagonal: bool,
) -> list[Array]:
    """Every case is a forward substitution, between transposes and reversals."""
    is_transposed = transpose_a == left_side
    a, b = a.T if is_transposed else a, b if left_side else b.T
    is_backward = lower == is_transposed
    if is_backward:
        a, b = lax.rev(a, (0, 1)), lax.rev(b, (0,))
    rows = []
    for k in range(len(a)):
        rows.append(b[:1] if unit_diagonal else b[:1] / a[k, k])
        if len(b) > 1:
            b = b[1:] - a[k + 1 :, k : k + 1] * rows[-1]
    x = jnp.concatenate(rows[::-1] if is_backward else rows)
    return [x if left_side else x.T]


def tridiagonal_solve(
    below: Array, diagonal: Array, above: Array, b: Array, *, perturb_singular: bool = False
) -> list[Array]:
    """With partial pivoting, or NaNs if the matrix is singular.

    A row is its three entries from the column that is being eliminated, and its right-hand sides.
    """
    zero = jnp.zeros_like(diagonal[0])

    def eliminate(row: Row, following: Row) -> tuple[Row, Row]:
        choose = partial(lax.select, abs(following[0]) > abs(row[0]))
        pivot, other = tuple(map(choose, following, row)), tuple(map(choose, row, following))
        factor = other[0] / pivot[0]
        first, second, sides = (x - factor * y for x, y in zip(other[1:], pivot[1:], strict=True))
        return (first, second, zero, sides), pivot

    def substitute(known: Row, row: Row) -> tuple[Row, Array]:
        x = (row[3] - row[1] * known[0] - row[2] * known[1]) / row[0]
        return (x, known[0]), x

    above = jnp.where(lax.iota(jnp.int32, len(b)) < len(b) - 1, above, 0)
    first: Row = diagonal[0], above[0], zero, b[0]
    last, upper = lax.scan(eliminate, first, (below[1:], diagonal[1:], above[1:], b[1:]))
    # A zero pivot has made all later rows NaNs, and the last unknown spreads them to the rest.
    x = last[3] / jnp.where(last[0] == 0, jnp.nan, last[0])
    known: Row = x, jnp.zeros_like(x)
    _, earlier = lax.scan(substitute, known, upper, reverse=True)
    return [_joined(earlier, x[None])]


def _first_largest(x: Array) -> Array:
    """As `argmax`, but a NaN never wins, and it takes a third of the instructions."""
    largest, *others = jnp.unstack(x)
    place = jnp.zeros_like(largest, jnp.int32)
    for number, other in enumerate(others, 1):
        wins = other > largest
        place, largest = jnp.where(wins, number, place), lax.select(wins, other, largest)
    return place


def _swapped_out(rows: Array, place: Array) -> tuple[Array, Array]:
    """The row at a computed place, and all but the first, which takes that place."""
    first, *others = jnp.unstack(rows)
    if not others:
        return first, rows[1:]
    is_there = lax.iota(jnp.int32, len(others)) + 1 == place
    chosen = first
    for there, other in zip(jnp.unstack(is_there), others, strict=True):
        chosen = lax.select(there, other, chosen)
    return chosen, jnp.where(lax.expand_dims(is_there, range(1, rows.ndim)), first, rows[1:])


def _joined(*blocks: Array) -> Array:
    """No kernel has a form for an empty array."""
    return jnp.concatenate([block for block in blocks if block.size])
