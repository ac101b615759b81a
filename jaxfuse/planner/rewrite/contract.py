"""Decides which products contract into fused multiply-adds.

It is decided once, on the whole graph, so a value is the same in every kernel that recomputes it.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from jaxfuse.ir.dtypes import F32, F64
from jaxfuse.planner.graph.nodes import Node, Var


def contract(nodes: Sequence[Node], results: Iterable[Var], rounded: Collection[Var]) -> None:
    """Contract each product that has no other use and is not among the `rounded`."""
    uses = Counter([*results, *(var for node in nodes for var in node.inputs)])
    factors = {node.output: found for node in nodes if (found := _factors(node))}
    for node in nodes:
        if node.kind not in ("add", "add_any", "sub") or node.reason is not None:
            continue
        for side, product in enumerate(node.inputs):
            alone = uses[product] == 1 and product not in rounded
            if product in factors and alone and product.shape == node.output.shape:
                subtracts = node.kind == "sub"
                node.kind, node.inputs = "contracted", (*factors[product], node.inputs[1 - side])
                node.params = {
                    "negate_product": subtracts and side == 1,
                    "negate_addend": subtracts and side == 0,
                }
                break


def _factors(node: Node) -> tuple[Var, ...]:
    if node.reason is not None or not node.outputs or node.output.dtype not in (F32, F64):
        return ()
    if node.kind == "square" or (node.kind == "integer_pow" and node.params["y"] == 2):
        return node.inputs * 2
    return node.inputs if node.kind == "mul" else ()
