"""Operations that a kernel decomposes into plainer ones: the small linear algebra of filters and
solvers, small convolutions, and short sorts and running sums.

A factorization is written for one matrix, a row or a block at a time. Its nodes so grow with the
side of the matrix and not with its work, and the mapping decides whether to unroll them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import cast

import jax
from jax import Array

from jaxfuse import compat
from jaxfuse.ir.dtypes import BOOL, F32, F64
from jaxfuse.planner import limits
from jaxfuse.planner.graph.kinds import CONVOLUTION
from jaxfuse.planner.graph.nodes import Node
from jaxfuse.planner.read import support
from jaxfuse.planner.read.decompositions import (
    convolution,
    elimination,
    householder,
    jacobi,
    sequences,
)
from jaxfuse.planner.refusal import Cause, Refusal, refusal
from jaxfuse.planner.rules.parameters import Understood, is_none, understands
from jaxfuse.planner.rules.running import RUNNING, Running

Decomposition = Callable[..., Sequence[Array]]


@dataclass(frozen=True)
class Factorization:
    """A factorization, or an operation on the factors of one."""

    of_one: Decomposition  # matrix, with the parameters as keywords
    params: Understood
    rank: int = 2  # of the first operand, less its batch
    longest: int = limits.SMALL_MATRIX  # side of that operand
    longest_inlined: int = 4  # side, if it is the same on every step of a loop
    is_iterative: bool = False


def _is_off(flag: bool) -> bool:
    return not flag


_TALL, _BANDED = limits.TALL_MATRIX, limits.BANDED_MATRIX
FACTORIZATIONS = {
    "lu": Factorization(elimination.lu, understands(), longest_inlined=2),
    "lu_pivots_to_permutation": Factorization(
        elimination.pivots_to_permutation, understands("permutation_size"), rank=1
    ),
    "cholesky": Factorization(elimination.cholesky, understands()),
    "triangular_solve": Factorization(
        elimination.triangular_solve,
        understands("left_side lower transpose_a conjugate_a unit_diagonal"),
    ),
    "tridiagonal_solve": Factorization(
        elimination.tridiagonal_solve,
        understands(perturb_singular=_is_off),
        rank=1,
        longest=_BANDED,
    ),
    "geqrf": Factorization(householder.geqrf, understands(), longest=_TALL),
    "ormqr": Factorization(householder.ormqr, understands("left transpose"), longest=_TALL),
    "householder_product": Factorization(householder.product, understands(), longest=_TALL),
    "qr": Factorization(
        householder.qr, understands("full_matrices use_magma", pivoting=_is_off), longest=_TALL
    ),
    "eigh": Factorization(
        jacobi.eigh,
        understands("lower sort_eigenvalues algorithm", subset_by_index=is_none),
        is_iterative=True,
    ),
    "svd": Factorization(
        jacobi.svd,
        understands("full_matrices compute_uv algorithm", subset_by_index=is_none),
        longest=_TALL,
        is_iterative=True,
    ),
}
_PARAMETERS = {
    **{kind: factorization.params for kind, factorization in FACTORIZATIONS.items()},
    **dict.fromkeys(RUNNING, understands("axis reverse")),
    "sort": understands("dimension is_stable num_keys"),
    "top_k": understands("k axis is_stable"),
    CONVOLUTION: understands(
        "window_strides padding lhs_dilation rhs_dilation dimension_numbers feature_group_count "
        "precision preferred_element_type out_sharding",
        batch_group_count=lambda count: count == 1,
    ),
    "empty": understands("shape dtype out_sharding"),
    "empty2": understands("dtype memory_space"),
}
DECOMPOSED = frozenset(_PARAMETERS)  # the kinds that are, if they are small


def decomposition_of(node: Node) -> Decomposition | Refusal | None:
    """What replaces a node in a kernel. A refusal if only its size speaks against that."""
    if node.kind not in DECOMPOSED or support.form_objection(node, _PARAMETERS[node.kind]):
        return None
    if not node.inputs:  # the residuals of a branch that is not taken
        return partial(_anything, node.output.aval)
    params, shape = node.params, node.inputs[0].shape
    if node.kind == CONVOLUTION:
        is_small = convolution.pieces_of(node) <= limits.CONVOLUTION_TAPS
        is_plain = node.output.dtype != BOOL and not node.is_sharded
        return partial(convolution.convolve, node) if is_small and is_plain else None
    if node.kind in RUNNING:  # a long one has a rule
        is_short = Running(node).length <= limits.SHORT_SEQUENCE
        return partial(sequences.running, Running(node)) if is_short else None
    if node.kind == "sort":
        if any(key.dtype.kind == "c" for key in node.inputs[: params["num_keys"]]):
            return None
        sort = partial(sequences.sort, params["dimension"], params["num_keys"])
        return _too_long(shape[params["dimension"]], limits.SORTED_TERMS) or sort
    if node.kind == "top_k":
        top = partial(sequences.top, params["k"], params["axis"])
        is_wide = node.inputs[0].dtype in (F32, F64) or node.inputs[0].dtype.kind in "iu"
        return (_too_long(shape[params["axis"]], limits.SORTED_TERMS) or top) if is_wide else None
    return _factorization(node)


def is_lengthy(node: Node) -> bool:
    """Whether it had better leave a loop whole, if no step changes it.

    The loops of a decomposition would run on every step, and its other pieces take a launch each.
    """
    if not node.inputs:
        return False
    if node.kind == CONVOLUTION:
        return True
    if found := FACTORIZATIONS.get(node.kind):
        return (
            found.is_iterative or max(node.inputs[0].shape[-found.rank :]) > found.longest_inlined
        )
    return node.inputs[0].shape[_sequence_axis(node)] > limits.SHORT_SEQUENCE


def batch_dims(node: Node) -> list[int]:
    """The dimensions, in all its operands and results, whose elements never meet."""
    rank = len(node.inputs[0].shape)
    if node.kind in FACTORIZATIONS:
        return list(range(rank - FACTORIZATIONS[node.kind].rank))
    if node.kind == CONVOLUTION:  # whose weights have none
        return []
    return [d for d in range(rank) if d != _sequence_axis(node)]


def zeros(aval: jax.core.ShapedArray) -> Array:
    """`jnp.zeros_like` takes no type that varies inside `shard_map`."""
    with jax.enable_x64():  # there is no operand to say whether it is on
        return cast(Array, compat.instantiate_zeros(compat.Zero(aval)))


def _sequence_axis(node: Node) -> int:
    return int(node.params["dimension" if node.kind == "sort" else "axis"])


def _factorization(node: Node) -> Decomposition | Refusal | None:
    found, operand = FACTORIZATIONS[node.kind], node.inputs[0]
    if operand.dtype not in (F32, F64) and operand.dtype.kind != "i":
        return None
    decomposition: Decomposition = partial(found.of_one, **node.params)
    for _ in batch_dims(node):
        decomposition = jax.vmap(decomposition)
    *shorter, longer = sorted(operand.shape[-found.rank :])
    too_wide = _too_long(max(shorter, default=0), limits.SMALL_MATRIX)
    return too_wide or _too_long(longer, found.longest) or decomposition


def _too_long(extent: int, limit: int) -> Refusal | None:
    too_long = refusal(Cause.TOO_LONG_TO_DECOMPOSE, limit=limit, extent=extent)
    return too_long if extent > limit else None


def _anything(aval: jax.core.ShapedArray) -> list[Array]:
    return [zeros(aval)]
