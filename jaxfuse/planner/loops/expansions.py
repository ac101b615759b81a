"""Operations that are written out in plainer ones: the small linear algebra of filters and solvers,
short sorts and running sums, and scans too short to be loops.

Outside a loop XLA's libraries do these well. Inside one they would cost it its kernel.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxfuse import compat
from jaxfuse.ir.dtypes import F32, F64
from jaxfuse.planner import limits
from jaxfuse.planner.graph.nodes import Node, Var
from jaxfuse.planner.read import support
from jaxfuse.planner.read.inline import Inliner

Expansion = Callable[..., Sequence[Array]]

_RUNNING = {"cumsum": lax.add, "cumprod": lax.mul, "cummax": lax.max, "cummin": lax.min}


def expand(scope: Inliner, node: Node, function: Expansion) -> tuple[Var, ...]:
    """Add the nodes of `function` to a scope, in place of `node`."""
    avals = [atom.aval for atom in node.eqn.invars]
    return tuple(scope.inline(compat.trace_flat(function, avals, function, None), node.inputs))


def without_loop(node: Node) -> Expansion | None:
    """What replaces a scan of no step or of one."""
    if node.kind != "scan" or node.eqn.effects or node.params["length"] not in (0, 1):
        return None
    return partial(_short_scan, node)


def written_out(node: Node) -> Expansion | None:
    """What replaces a node in a loop's body."""
    params = node.params
    if node.kind == "scan":
        return without_loop(node)
    if node.kind in ("empty", "empty2"):  # the residuals of a branch that is not taken
        return lambda: [jnp.zeros_like(node.output.aval)]
    if node.kind == "custom_linear_solve":
        return partial(_linear_solve, params)
    if node.kind in _RUNNING and _is_short(node, params["axis"], limits.UNROLLED_STEPS):
        return partial(_running, _RUNNING[node.kind], params["axis"], params["reverse"])
    if node.kind == "sort" and _is_short(node, params["dimension"], limits.SMALL_MATRIX):
        has_order = params["num_keys"] == 1 and node.output.dtype.kind != "c"
        return partial(_sort, params["dimension"]) if has_order else None
    if node.kind in _ON_MATRICES and _is_short(node, -1, limits.SMALL_MATRIX):
        *_, rows, columns = node.inputs[0].shape
        if rows == columns and node.inputs[0].dtype in (F32, F64):
            return partial(_ON_MATRICES[node.kind], **params)
    return None


def _is_short(node: Node, dimension: int, limit: int) -> bool:
    return support.array_objection(node) is None and node.inputs[0].shape[dimension] <= limit


def _short_scan(scan: Node, *operands: Array) -> list[Array]:
    consts, carries = compat.scan_counts(scan.eqn.params)
    if scan.params["length"] == 0:
        empty = [jnp.zeros(var.aval.shape, var.aval.dtype) for var in scan.outputs[carries:]]
        return [*operands[consts : consts + carries], *empty]
    slices = [lax.squeeze(x, [0]) for x in operands[consts + carries :]]
    jaxpr = compat.open_jaxpr(scan.params["jaxpr"])
    results = compat.eval_jaxpr(*jaxpr, *operands[: consts + carries], *slices)
    return [*results[:carries], *(jnp.expand_dims(y, 0) for y in results[carries:])]


def _linear_solve(params: Any, *operands: Array) -> list[Array]:
    """Its operands are the constants of four functions, then the right-hand side."""
    counts = params["const_lengths"]
    first = counts.matvec + counts.vecmat
    own, sides = operands[first : first + counts.solve], operands[sum(counts) :]
    return list(compat.eval_jaxpr(*compat.open_jaxpr(params["jaxprs"].solve), *own, *sides))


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


_ON_MATRICES: dict[str, Expansion] = {
    "lu": _lu,
    "cholesky": _cholesky,
    "triangular_solve": _triangular_solve,
}
SMALL_ONLY = frozenset([*_RUNNING, "sort", *_ON_MATRICES])  # kinds that are written out if small
