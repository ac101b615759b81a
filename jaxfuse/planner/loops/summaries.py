"""Moves out of a scan the reductions across lanes that it only returns.

The cotangent of an `xs` that lanes share is a sum over the lanes for each step. No later step needs
it, so the loop can stack the terms instead. The sum, and all that follows from it, is then computed
for all steps at once, after the loop. Terms that no carry has a part in need not even be stacked.
"""

from collections.abc import Collection
from functools import partial

import jax
from jax import Array, lax

from jaxfuse import compat
from jaxfuse.planner.graph import kinds
from jaxfuse.planner.graph.nodes import Node, Refusal, Var, producers
from jaxfuse.planner.loops.body import Body, is_as_written, terms_of
from jaxfuse.planner.partition import ties
from jaxfuse.planner.read import support
from jaxfuse.planner.read.inline import Inliner


def summary_lengths(body: Body) -> list[int]:
    """How many terms the reductions have that a scan could do without, the most first."""
    if not body.states:  # a map is there to not have all steps at once
        return []
    needed = set(body.makers([state.next for state in body.states]))
    nodes = [node for node in body.makers(body.stacked.values()) if node not in needed]
    return sorted({terms_of(node) for node in nodes} - {0, 1}, reverse=True)


def move_summaries(body: Body, after: Inliner, shortest: int) -> dict[Var, Var]:
    """Rewrite `body` without its reductions of at least `shortest` terms that no carry needs.

    Returns the results that the loop has lost, each with the array of `after` to replace it.
    """
    return _Summaries(body, after, shortest).move()


class _Summaries:
    def __init__(self, body: Body, after: Inliner, shortest: int) -> None:
        self.body, self.after = body, after
        self.xs: dict[Var, Var] = {}  # by what a step sees of them
        self.carried = {body.count, *(state.current for state in body.states)}  # or made from such
        self.late: set[Var] = set()  # made by a long reduction, or from one
        needed = set(body.makers([state.next for state in body.states]))
        for node in body.live_nodes():
            if node.kind == "step" and node.inputs[1] is body.count:
                self.xs[node.output] = node.inputs[0]
                continue
            movable = is_as_written(node) or node.kind == "select_n"
            if not movable or self.carried.intersection(node.inputs):
                self.carried.update(node.outputs)
            waits = terms_of(node) >= shortest or self.late.intersection(node.inputs)
            if waits and movable and node not in needed:
                self.late.update(node.outputs)

    def move(self) -> dict[Var, Var]:
        body = self.body
        lost = {stacked: var for stacked, var in body.stacked.items() if var in self.late}
        kept = {var: stacked for stacked, var in body.stacked.items() if stacked not in lost}
        at_hand, inside = self.xs | kept, set(body.nodes)
        if any(map(ties.compares, body.makers(lost.values()))):
            # A copy could round otherwise than the loop does, and its maximum then match nothing.
            staying = body.makers([*kept, *(state.next for state in body.states)])
            self.carried.update(node.output for node in staying if ties.rounds(node))

        def stays(var: Var) -> bool:
            in_loop = var in self.carried and var not in self.late and not _only_grows(var)
            return in_loop or var in at_hand or var.node not in inside

        nodes = list(producers(lost.values(), lambda node: node.inputs, stays))
        inputs = dict.fromkeys(var for node in nodes for var in node.inputs)
        terms = [v for v in inputs if stays(v) and v in self.carried and v not in at_hand]
        self._check_memory(nodes, terms, {*at_hand, *lost.values()})
        added = {var: self._with_time(var) for var in terms}
        body.stacked = {ys: var for ys, var in body.stacked.items() if ys not in lost}
        body.stacked |= {stacked: var for var, stacked in added.items()}
        all_steps = self._for_all_steps(nodes, at_hand | added)
        return {stacked: all_steps[var] for stacked, var in lost.items()}

    def _check_memory(self, nodes: list[Node], terms: list[Var], stored: Collection[Var]) -> None:
        """All that newly goes through memory must be no more than the loop's `xs` and `ys`."""
        changing = {*self.xs, *self.carried, *self.late}
        new = set(terms)
        for node in nodes:
            if changing.intersection(node.inputs):
                changing.update(node.outputs)
                if node.kind in kinds.MATRIX_PRODUCTS:  # nothing is fused into it
                    new.update(changing.intersection([*node.inputs, node.output]))
        # The rest is fused into the reductions, but it must not be huge in case some of it is not.
        made = changing.intersection(var for node in nodes for var in node.outputs)
        is_huge = max((var.size for var in made), default=0) > sum(var.size for var in stored)
        needed = sum(var.nbytes for var in new.difference(stored))
        if is_huge or needed > sum(var.nbytes for var in stored):
            raise Refusal("the terms of all its steps would need more memory than its xs and ys")

    def _with_time(self, var: Var) -> Var:
        stack = lambda x: [lax.broadcast(x, (self.body.length or 0,))]
        return support.var_of(compat.trace_flat(stack, [var.aval], stack, None).out_avals[0])

    def _for_all_steps(self, nodes: list[Node], stacked: dict[Var, Var]) -> dict[Var, Var]:
        """Adds `nodes` after the loop, each mapped over time unless it is the same on all steps."""
        stacked, same, rounded = dict(stacked), dict[Var, Var](), self.after.notes.rounded
        for node in nodes:
            axes = tuple(0 if var in stacked else None for var in node.inputs)
            function = partial(_compute, node)
            if maps := 0 in axes or not self.late.isdisjoint(node.outputs):
                function = jax.vmap(function, axes, axis_size=self.body.length)
            inputs = [stacked.get(var) or same.get(var, var) for var in node.inputs]
            jaxpr = compat.trace_flat(function, [var.aval for var in inputs], function, None)
            copies = dict(zip(node.outputs, self.after.inline(jaxpr, inputs), strict=True))
            rounded.update([copy for var, copy in copies.items() if var in rounded])
            (stacked if maps else same).update(copies)
        return stacked


def _only_grows(var: Var) -> bool:
    """Whether it is a wider copy of another array, which takes less memory to stack."""
    node = var.node
    if not node or node.kind not in ("convert_element_type", "broadcast_in_dim"):
        return False
    return is_as_written(node) and node.inputs[0].nbytes < var.nbytes


def _compute(node: Node, *operands: Array) -> list[Array]:
    if node.kind == "select_n":  # which may stand for a branch
        return [lax.select_n(*operands)]
    return list(compat.rebind(node.eqn, operands))
