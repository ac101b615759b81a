"""Reads a whole function."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxfuse import compat
from jaxfuse.planner.graph import kinds
from jaxfuse.planner.graph.nodes import Graph, Node, Var
from jaxfuse.planner.read import support
from jaxfuse.planner.read.batched_indices import with_batching_dims
from jaxfuse.planner.read.folding import value_of
from jaxfuse.planner.read.inline import Inliner, Notes, judged
from jaxfuse.planner.read.loops import add_loop
from jaxfuse.planner.read.rolls import as_roll
from jaxfuse.planner.read.windows import as_windows
from jaxfuse.planner.refusal import Cause, refusal
from jaxfuse.planner.rules import Family, family_of
from jaxfuse.planner.rules.parameters import understands
from jaxfuse.planner.rules.running import RUNNING

_CONTROL_FLOW = {"cond": Cause.BRANCH, kinds.CHECKPOINT: Cause.CHECKPOINT}


def read_function(closed_jaxpr: Any, platform: str) -> Graph:
    jaxpr = compat.dce(closed_jaxpr)
    inputs = [support.var_of(aval) for aval in jaxpr.in_avals]
    top = _TopLevel(platform)
    outputs = top.inline(jaxpr, inputs)
    return Graph(inputs, outputs, _live(top.nodes, outputs), top.notes.constants, top.notes.donated)


def _live(nodes: Sequence[Node], outputs: Sequence[Var]) -> list[Node]:
    """Reading drops empty pieces and branches not taken, and so may leave work with no user."""
    needed, kept = set(outputs), []
    for node in reversed(nodes):
        if node.has_effects or not needed.isdisjoint(node.outputs):
            needed.update(node.sources)
            kept.append(node)
    return kept[::-1]


class _TopLevel(Inliner):
    def __init__(self, platform: str) -> None:
        super().__init__(Notes(platform=platform))
        self._reductions: dict[Hashable, Node] = {}

    def looks_into(self, eqn: Any) -> bool:
        # A checkpoint's recomputation must stay apart from the forward pass, behind its barrier.
        params = eqn.params
        recomputes = params.get("differentiated") and np.any(params.get("prevent_cse"))
        return not recomputes and super().looks_into(eqn)

    def add(self, node: Node) -> Sequence[Var]:
        if node.kind in kinds.LOOPS:
            return add_loop(self, node)
        if node.kind == "cond" and (which := value_of(node.inputs[0])) is not None:
            branches = node.params["branches"]
            taken = branches[min(max(int(which), 0), len(branches) - 1)]
            if not support.form_objection(node, understands("branches")):
                return self.inline(taken, node.inputs[1:], node.eqn)
        if node.kind in _CONTROL_FLOW:
            node = replace(node, refusal=refusal(_CONTROL_FLOW[node.kind]))
        else:
            node = as_windows(as_roll(support.outside_loops(with_batching_dims(judged(node)))))
        if family_of(node) is Family.REDUCTION or (
            node.kind in RUNNING and not support.objection(node)
        ):
            # A variance finds the mean again. Each would be split, and have a launch of its own.
            along = tuple(node.params.get("axes", node.params.items()))
            key = node.kind, node.inputs, along, node.output.aval
            if (first := self._reductions.setdefault(key, node)) is not node:
                return first.outputs
        self.nodes.append(node)
        return node.outputs
