"""A *check* is a vote that only traps read, as in `error_if`. A thread may pass some of them by.

If every thread comes to a trap, it does not matter whose flags each of them tests there.
"""

from collections.abc import Collection, Iterable, Set

from jaxfuse.planner.analyse.dependence import diverging_in, steering_in
from jaxfuse.planner.graph import kinds
from jaxfuse.planner.graph.loops import LoopNode
from jaxfuse.planner.graph.nodes import Node, Var, producers


def checks_among(loop: LoopNode, votes: Collection[Node]) -> set[Node]:
    steering = steering_in(loop)
    return {vote for vote in votes if vote.output not in steering}


class Divergence:
    """Where the threads of a nest go different ways, if each casts these votes by itself."""

    def __init__(self, loop: LoopNode, votes: Iterable[Node]) -> None:
        self.loop, self.diverging = loop, _diverging_by(loop, votes)
        self.left_apart = [
            each
            for each in loop.nest()
            if each.control.stops_apart or each.control.predicate in self.diverging
        ]

    def skippable(self, checks: Set[Node]) -> set[Node]:
        """Those whose trap is in a loop that threads leave apart, or depends on a second vote."""
        if not checks:
            return set()
        verdicts = _diverging_by(self.loop, checks)
        diverging = verdicts | self.diverging
        joins_two_votes = lambda var: var.node and len(diverging.intersection(var.node.inputs)) > 1
        doubtful = set(filter(joins_two_votes, verdicts))
        for each in self.left_apart:
            doubtful |= trap_tests_in(each) - set(each.inputs)  # `trap_ahead` repeats the others
        behind = producers(doubtful, lambda node: node.inputs, lambda var: var not in verdicts)
        return {node for node in behind if node in checks}


def trap_tests_in(loop: LoopNode) -> set[Var]:
    return {node.inputs[1] for node in loop.operations() if node.kind == kinds.TRAP}


def _diverging_by(loop: LoopNode, votes: Iterable[Node]) -> set[Var]:
    return diverging_in(loop, (vote.output for vote in votes), in_lockstep=False)
