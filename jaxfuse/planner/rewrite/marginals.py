"""Finds a total from a marginal that the program has anyway, such as `x.sum()` from `x.sum(0)`."""

from dataclasses import replace

from jaxfuse import compat
from jaxfuse.ir.gpu import Gpu
from jaxfuse.planner.graph.nodes import Graph, Node, Var
from jaxfuse.planner.read.inline import Inliner, Notes
from jaxfuse.planner.rules.reductions import Reduction, has_parts


def with_marginals(graph: Graph, gpu: Gpu) -> Graph:
    siblings: dict[tuple[str, Var], list[Reduction]] = {}
    for node in graph.nodes:
        if has_parts(node) and _saves_a_pass(node, gpu):
            siblings.setdefault((node.kind, node.inputs[0]), []).append(Reduction(node))
    marginal_of = {
        total.node: max(marginals, key=lambda each: each.length)
        for alike in siblings.values()
        for total in alike
        if (marginals := [each for each in alike if set(each.dims) < set(total.dims)])
    }
    placed: dict[Node, Node] = {}

    def place(node: Node) -> None:
        """A marginal that the program computes later moves up."""
        if node not in placed:
            if marginal := marginal_of.get(node):
                place(marginal.node)
            placed[node] = _from_marginal(node, marginal) if marginal else node

    for node in graph.nodes:
        place(node)
    return replace(graph, nodes=list(placed.values()))


def _from_marginal(total: Node, marginal: Reduction) -> Node:
    """With an equation of its own. By the old one XLA would compute the terms anew, in its way."""
    axes = tuple(n for d, n in marginal.kept[0].items() if d in Reduction(total).dims)
    scope = Inliner(Notes())
    scope.call(total.eqn, lambda x: compat.rebind(total.eqn, [x], axes=axes), marginal.node.outputs)
    (node,) = scope.nodes
    return replace(node, outputs=total.outputs)


def _saves_a_pass(node: Node, gpu: Gpu) -> bool:
    """A total that waits for a marginal takes one more launch, which a cached pass is not worth."""
    return node.inputs[0].nbytes > gpu.l2_bytes
