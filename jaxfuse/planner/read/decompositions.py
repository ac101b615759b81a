"""Operations that a loop's body decomposes into plainer ones: the small linear algebra of filters
and solvers, and short sorts and running sums.

Outside a loop XLA's libraries do these well. Inside one they would cost it its kernel.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxfuse.ir.dtypes import F32, F64
from jaxfuse.planner import limits
from jaxfuse.planner.graph.nodes import Node
from jaxfuse.planner.read import support
from jaxfuse.planner.refusal import Cause, Refusal, refusal
from jaxfuse.planner.rules.parameters import understands

Decomposition = Callable[..., Sequence[Array]]

_RUNNING = {"cumsum": lax.add, "cumprod": lax.mul, "cummax": lax.max, "cummin": lax.min}
_PARAMETERS = {
    **dict.fromkeys(_RUNNING, understands("axis reverse")),
    "sort": understands("dimension is_stable", num_keys=lambda keys: keys == 1),
    "lu": understands(),
    "cholesky": understands(),
    "triangular_solve": understands("left_side lower transpose_a conjugate_a unit_diagonal"),
    "empty": understands("shape dtype out_sharding"),
    "empty2": understands("dtype memory_space"),
}
DECOMPOSED = frozenset(_PARAMETERS)  # the kinds that are, if they are small


def decomposition_of(node: Node) -> Decomposition | Refusal | None:
    """What replaces a node in a loop's body. A refusal if only its size speaks against that."""
    if node.kind not in DECOMPOSED or support.form_objection(node, _PARAMETERS[node.kind]):
        return None
    if not node.inputs:  # the residuals of a branch that is not taken
        return partial(_anything, node.output.aval)
    params, shape, dtype = node.params, node.inputs[0].shape, node.inputs[0].dtype
    if node.kind in _RUNNING:
        running = partial(_running, _RUNNING[node.kind], params["axis"], params["reverse"])
        return _up_to(limits.RUNNING_TERMS, shape[params["axis"]], running)
    if node.kind == "sort":
        sort, length = partial(_sort, params["dimension"]), shape[params["dimension"]]
        return _up_to(limits.SMALL_MATRIX, length, sort) if dtype.kind != "c" else None
    if shape[-2] != shape[-1] or dtype not in (F32, F64):
        return None
    return _up_to(limits.SMALL_MATRIX, shape[-1], partial(_ON_MATRICES[node.kind], **params))


def _up_to(limit: int, extent: int, decomposition: Decomposition) -> Decomposition | Refusal:
    too_long = refusal(Cause.TOO_LONG_TO_DECOMPOSE, limit=limit, extent=extent)
    return decomposition if extent <= limit else too_long


def _anything(aval: jax.core.ShapedArray) -> list[Array]:
    return [zeros(aval)]


def zeros(aval: jax.core.ShapedArray) -> Array:
    with jax.enable_x64():  # there is no operand to say whether it is on
        return jnp.zeros_like(aval)


def _running(combine: Callable[..., Array], axis: int, reverse: bool, x: Array) -> list[Array]:
    order = -1 if reverse else 1
    return [jnp.stack(list(accumulate(jnp.unstack(x, axis=axis)[::order], combine))[::order], axis)]


def _sort(axis: int, *operands: Array) -> list[Array]:
    """An insertion sort by the first operand. It is stable, and puts NaNs last."""
    items = list(zip(*(jnp.unstack(operand, axis=axis) for operand in operands), strict=True))
    for end in range(1, len(items)):
        for k in range(end, 0, -1):
            low, high = items[k - 1], items[k]
            swap = (high[0] < low[0]) | (jnp.isnan(low[0]) & ~jnp.isnan(high[0]))
            items[k - 1] = tuple(map(partial(lax.select, swap), high, low))
            items[k] = tuple(map(partial(lax.select, swap), low, high))
    return [jnp.stack(column, axis) for column in zip(*items, strict=True)]


def _entries(matrix: Array) -> list[list[Array]]:
    return [list(jnp.unstack(row, axis=-1)) for row in jnp.unstack(matrix, axis=-2)]


def _matrix(entries: Sequence[Sequence[Array]]) -> Array:
    return jnp.stack([jnp.stack(row, -1) for row in entries], -2)


def _lu(matrix: Array) -> list[Array]:
    """Gaussian elimination with partial pivoting: the factors, the pivots and the permutation."""
    size = matrix.shape[-1]
    numbers = [jnp.full(matrix.shape[:-2], i, jnp.int32) for i in range(size)]
    rows = [[*row, number] for row, number in zip(_entries(matrix), numbers, strict=True)]
    pivots = []
    for k in range(size):
        pivot, best = numbers[k], rows[k]
        for i in range(k + 1, size):
            choose = partial(lax.select, abs(rows[i][k]) > abs(best[k]))
            pivot, best = choose(numbers[i], pivot), list(map(choose, rows[i], best))
        divisor = jnp.where(best[k] == 0, 1, best[k])
        for i in range(k + 1, size):
            row = rows[i] = list(map(partial(lax.select, pivot == i), rows[k], rows[i]))
            row[k] /= divisor
            for j in range(k + 1, size):
                row[j] -= row[k] * best[j]
        rows[k] = best
        pivots.append(pivot)
    permutation = jnp.stack([row.pop() for row in rows], -1)
    return [_matrix(rows), jnp.stack(pivots, -1), permutation]


def _cholesky(matrix: Array) -> list[Array]:
    """The lower factor, or NaNs if the matrix is not positive definite."""
    factor = _entries(matrix)
    for i, row in enumerate(factor):
        for j in range(i + 1):
            for k in range(j):
                row[j] -= row[k] * factor[j][k]
            row[j] = jnp.sqrt(row[j]) if i == j else row[j] / factor[j][j]
    definite = factor[-1][-1] > 0  # an earlier failure has made this a NaN
    return [jnp.tril(jnp.where(definite[..., None, None], _matrix(factor), jnp.nan))]


def _triangular_solve(
    a: Array,
    b: Array,
    *,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    conjugate_a: bool,  # means nothing for real numbers
    unit_diagonal: bool,
) -> list[Array]:
    transposed, axis = transpose_a == left_side, -2 if left_side else -1
    entries, unknowns = _entries(a.mT if transposed else a), list(jnp.unstack(b, axis=axis))
    order = range(len(entries))[:: 1 if lower != transposed else -1]
    for solved, i in enumerate(order):
        for j in order[:solved]:
            unknowns[i] -= entries[i][j][..., None] * unknowns[j]
        if not unit_diagonal:
            unknowns[i] /= entries[i][i][..., None]
    return [jnp.stack(unknowns, axis)]


_ON_MATRICES: dict[str, Decomposition] = {
    "lu": _lu,
    "cholesky": _cholesky,
    "triangular_solve": _triangular_solve,
}
