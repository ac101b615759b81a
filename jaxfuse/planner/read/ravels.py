"""Takes a reduction over a flattened field to the field itself, as `jnp.vdot(u, v)` needs.

Flattened, a field's elements would have to be dealt out anew for each sum.
"""

from collections.abc import Callable, Sequence

from jax import Array

from jaxfuse import compat
from jaxfuse.ir.ops import OPS
from jaxfuse.planner import limits
from jaxfuse.planner.graph.nodes import Node, Var, producers
from jaxfuse.planner.read import support
from jaxfuse.planner.rules import Family, family_of
from jaxfuse.planner.rules.reductions import Reduction

Unravelled = tuple[Callable[..., Sequence[Array]], list[Var]]


def unravelled(node: Node) -> Unravelled | None:
    """A function that gives a reduction's result from the fields, and those."""
    if family_of(node) is not Family.REDUCTION or node.is_sharded or support.objection(node):
        return None
    reduction, flat = Reduction(node), node.inputs[0].shape
    last, batch = len(flat) - 1, {d: d for d in range(len(flat) - 1)}
    if reduction.finds_index or any(dims != (last,) for dims in reduction.reduced):
        return None
    if any(kept != batch for kept in reduction.kept):
        return None
    ends = lambda var: not var.shape or not var.node or not _is_elementwise(var.node, flat)
    chain = list(producers(node.inputs, lambda each: each.operands, ends))
    leaves = [*dict.fromkeys(v for each in (*chain, node) for v in each.operands if ends(v))]
    sources = [_field(var, flat) if var.shape else var for var in leaves]
    fields = [var for var in sources if var]
    if len(fields) < len(leaves) or len({var.shape for var in fields if var.shape}) != 1:
        return None

    def reduced(*arrays: Array) -> list[Array]:
        known = dict(zip(leaves, arrays, strict=True))
        for each in chain:
            (known[each.output],) = compat.rebind(each.eqn, [known[v] for v in each.operands])
        operands = [known[var] for var in node.operands]
        dims, shared = tuple(range(last, operands[0].ndim)), tuple(batch)
        if reduction.is_product:
            numbers = (dims, dims), (shared, shared)
            return compat.rebind(node.eqn, operands, dimension_numbers=numbers)
        return compat.rebind(node.eqn, operands, axes=dims)

    return reduced, fields


def _is_elementwise(node: Node, shape: tuple[int, ...]) -> bool:
    is_plain = node.kind in OPS or node.kind in ("integer_pow", "select_n")
    return is_plain and not node.refusal and all(v.shape in (shape, ()) for v in node.operands)


def _field(var: Var, flat: tuple[int, ...]) -> Var | None:
    """The array whose last dimensions have been merged into that of `var`, if those are long."""
    if not var.node or var.node.kind != "reshape" or var.node.refusal:
        return None
    (source,), batch = var.node.inputs, len(flat) - 1
    is_field = sum(n >= limits.FIELD_SIDE for n in source.shape[batch:]) > 1
    return source if is_field and source.shape[:batch] == flat[:batch] else None
