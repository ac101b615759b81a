"""The last touches to a graph: products contract into FMAs, and repeated work is merged.

Contraction is decided once, on the whole graph as it was written, so a value is the same in every
kernel that recomputes it. It defines arrays anew where other passes replace them, because
mappings name them.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from jaxfuse.ir.dtypes import F32, F64
from jaxfuse.planner.graph.loops import LoopNode
from jaxfuse.planner.graph.nodes import Graph, Node, Var
from jaxfuse.planner.rewrite.repeats import without_repeats

PRODUCTS = frozenset(["mul", "square", "integer_pow"])  # the kinds that may contract


def finished(graph: Graph) -> Graph:
    graph = replace(graph, nodes=_contracted(graph.nodes, graph.outputs))
    return _with_distinct_results(without_repeats(graph))


def _with_distinct_results(graph: Graph) -> Graph:
    nodes, outputs, seen = list(graph.nodes), list(graph.outputs), set()
    for number, var in enumerate(outputs):
        # A kernel can write an array twice for less than XLA's copy of it would cost.
        if var in seen and var.node and var.node.refusal is None:
            nodes.append(Node("duplicate", (var,), (var.like(),)))
            outputs[number] = nodes[-1].output
        seen.add(var)
    return replace(graph, nodes=nodes, outputs=outputs)


def _contracted(nodes: Sequence[Node], results: Iterable[Var]) -> list[Node]:
    """Each product that has no other use, and that the program has not named, joins its sum."""
    uses = Counter([*results, *(var for node in nodes for var in node.inputs)])
    factors = {node.output: found for node in nodes if (found := _factors(node))}

    def contracted(node: Node) -> Node:
        if isinstance(node, LoopNode):
            return replace(node, body=tuple(_contracted(node.body, node.results)))
        if node.kind not in ("add", "add_any", "sub") or node.refusal is not None:
            return node
        for side, product in enumerate(node.inputs):
            alone = uses[product] == 1 and not product.is_named
            if product in factors and alone and product.shape == node.output.shape:
                subtracts = node.kind == "sub"
                signs = {
                    "negate_product": subtracts and side == 1,
                    "negate_addend": subtracts and side == 0,
                }
                inputs = (*factors[product], node.inputs[1 - side])
                return replace(node, kind="contracted", inputs=inputs, params=signs)
        return node

    return list(map(contracted, nodes))


def _factors(node: Node) -> tuple[Var, ...]:
    if node.refusal is not None or not node.outputs or node.output.dtype not in (F32, F64):
        return ()
    if node.kind == "square" or (node.kind == "integer_pow" and node.params["y"] == 2):
        return node.inputs * 2
    return node.inputs if node.kind == "mul" else ()
