"""Checks, the votes that only traps read, and which of them a thread may pass by.

If every thread comes to a trap, it does not matter whose flags each of them tests there.
"""

from collections.abc import Collection, Set

from jaxfuse.planner.analyse.dependence import diverging_in, steering_in
from jaxfuse.planner.graph import kinds
from jaxfuse.planner.graph.loops import LoopNode
from jaxfuse.planner.graph.nodes import Node, Var, producers


def checks_among(loop: LoopNode, votes: Collection[Node]) -> set[Node]:
    steering = steering_in(loop)
    return {vote for vote in votes if vote.output not in steering}


def skippable(loop: LoopNode, checks: Set[Node], steering: Collection[Node]) -> set[Node]:
    """Those whose trap is in a loop that threads leave apart, or depends on another vote too."""
    if not checks:
        return set()
    verdicts = diverging_in(loop, (check.output for check in checks), in_lockstep=False)
    diverging = verdicts | diverging_in(loop, (v.output for v in steering), in_lockstep=False)
    doubtful = {v for v in verdicts if v.node and len(diverging.intersection(v.node.inputs)) > 1}
    for each in loop.nest():
        if each.control.stops_apart or each.control.predicate in diverging:
            doubtful |= _tests_in(each).difference(each.inputs)  # `trap_ahead` repeats the others
    behind = producers(doubtful, lambda node: node.inputs, lambda var: var not in verdicts)
    return {node for node in behind if node in checks}


def _tests_in(loop: LoopNode) -> set[Var]:
    return {node.inputs[1] for node in loop.operations() if node.kind == kinds.TRAP}
