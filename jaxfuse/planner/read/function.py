"""From a jaxpr to a graph, in which each node is fusible or says why it is not."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from jaxfuse import compat
from jaxfuse.planner.graph import kinds
from jaxfuse.planner.graph.nodes import Graph, Node, Refusal, Var
from jaxfuse.planner.loops.attempt import explain_refusal, fuse_loop
from jaxfuse.planner.loops.expansions import expand, without_loop
from jaxfuse.planner.read import support
from jaxfuse.planner.read.inline import Inliner, Notes, simplified
from jaxfuse.planner.read.rolls import as_roll
from jaxfuse.planner.rewrite.contract import contract
from jaxfuse.planner.rules import Family, family_of
from jaxfuse.planner.setting import Veto


def normalize(closed_jaxpr: Any, veto: Veto) -> Graph:
    """`veto` may refuse the plan of a loop, which then stays the equation that it was."""
    jaxpr = compat.dce(closed_jaxpr)
    inputs = [support.var_of(aval) for aval in jaxpr.in_avals]
    top = _TopLevel(veto)
    outputs = top.inline(jaxpr, inputs)
    seen = set()
    for number, var in enumerate(outputs):
        # A kernel can write an array twice for less than XLA's copy of it would cost.
        if var in seen and var.node and var.node.reason is None:
            top.nodes.append(Node("duplicate", (var,), (Var(var.shape, var.dtype, var.aval),)))
            outputs[number] = top.nodes[-1].output
        seen.add(var)
    contract(top.nodes, outputs, top.notes.rounded)
    return Graph(inputs, outputs, top.nodes, top.notes.constants, top.notes.donated)


class _TopLevel(Inliner):
    def __init__(self, veto: Veto) -> None:
        super().__init__(Notes())
        self.veto = veto
        self._reductions: dict[Hashable, Node] = {}

    def looks_into(self, eqn: Any) -> bool:
        # A checkpoint's recomputation must stay apart from the forward pass, behind its barrier.
        params = eqn.params
        recomputes = params.get("differentiated") and np.any(params.get("prevent_cse"))
        return not recomputes and super().looks_into(eqn)

    def add(self, node: Node) -> tuple[Var, ...]:
        if function := without_loop(node):
            return expand(self, node, function)
        if node.kind in kinds.LOOPS:
            try:
                nodes, results = fuse_loop(node, self.notes, self.veto)
            except Refusal as refusal:
                node.reason = explain_refusal(refusal)
            else:
                self.nodes += nodes
                return results
        elif node.kind == "cond":
            node.reason = "XLA chooses the branch"
        elif node.kind == kinds.CHECKPOINT:
            node.reason = "it is the recomputation of a checkpoint"
        else:
            node.reason = support.objection(node, in_loop=False)
        if family_of(as_roll(simplified(node))) is Family.REDUCTION:
            # A variance finds the mean again. Each would have its own parts, and its own launch.
            key = node.kind, node.inputs, tuple(node.params["axes"]), node.output.aval
            if (first := self._reductions.setdefault(key, node)) is not node:
                return first.outputs
        self.nodes.append(node)
        return node.outputs
