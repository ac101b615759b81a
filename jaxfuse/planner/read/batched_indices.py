"""Recognises the batch in `x[arange(n), i]`, which the gradient of a determinant has too.

As written, any lane could read or write any other. With a batching dimension, as `vmap` would have
given, each keeps to itself.
"""

from dataclasses import replace

from jaxfuse.ir.affine import Affine, Axis, Position, along
from jaxfuse.planner.graph.nodes import Node, Var
from jaxfuse.planner.read import support
from jaxfuse.planner.rules import family_of
from jaxfuse.planner.rules.evaluator import Evaluator, Misfit
from jaxfuse.planner.rules.values import affine_of

_EFFORT = 64  # values that an `arange` may go through, as when negative indices are wrapped

# What dimension numbers call the indexed dimensions, those left out of a window, and the indices'
# own batching dimensions.
_GATHER = "start_index_map", "collapsed_slice_dims", "start_indices_batching_dims"
_SCATTER = "scatter_dims_to_operand_dims", "inserted_window_dims", "scatter_indices_batching_dims"


def with_batching_dims(node: Node) -> Node:
    """The node, with a batching dimension for each index that only counts, if one other is left."""
    if not (pieces := _index_pieces(node)):
        return node
    (operand, _, *rest), numbers = node.inputs, node.params["dimension_numbers"]
    names = _GATHER if node.kind == "gather" else _SCATTER
    indexed, left_out, paired = (tuple(getattr(numbers, name)) for name in names)
    pairs = dict(zip(numbers.operand_batching_dims, paired, strict=True))
    others = []
    for piece, d in zip(pieces, indexed, strict=True):
        counted = _counted_dimension(piece, operand.shape[d]) if d in left_out else None
        if counted is None or counted in pairs.values():
            others.append((piece, d))
        else:
            pairs[d] = counted
    if len(others) != 1:
        return node
    ((piece, d),), batch = others, tuple(sorted(pairs))
    changed = (d,), tuple(n for n in left_out if n not in pairs), tuple(pairs[n] for n in batch)
    numbers = numbers._replace(**dict(zip(names, changed)), operand_batching_dims=batch)
    eqn = node.eqn.replace(
        params={**node.params, "dimension_numbers": numbers, "indices_are_sorted": False}
    )
    batched = Node(node.kind, (operand, piece, *rest), node.outputs, eqn.params, eqn)
    return replace(batched, refusal=support.objection(batched))


def _index_pieces(node: Node) -> tuple[Var, ...]:
    """The arrays that were joined into the indices of a gather or scatter, one for each index."""
    if not node.is_understood or not node.kind.startswith(("gather", "scatter")):
        return ()
    if node.is_sharded:
        return ()
    indices, join = node.inputs[1], node.inputs[1].node
    if join is None or join.kind != "concatenate" or join.refusal:
        return ()
    is_last = join.params["dimension"] == len(indices.shape) - 1
    return join.inputs if is_last and len(join.inputs) == indices.shape[-1] > 1 else ()


def _counted_dimension(indices: Var, extent: int) -> int | None:
    """The dimension of this extent along which they are 0, 1, 2 and so on, if there is one."""
    position = tuple(along(Axis(n)) for n in indices.shape)
    index = index_at(indices, position)
    return next((d for d, c in enumerate(position) if c == index and c.hi + 1 == extent > 1), None)


def index_at(indices: Var, position: Position) -> Affine | None:
    """An element of an array of integers, if it only counts along the position."""
    evaluator = Evaluator(lambda var: var.node is None or family_of(var.node) is None, _EFFORT)
    try:
        return affine_of(evaluator.value(indices, position))
    except Misfit:
        return None
