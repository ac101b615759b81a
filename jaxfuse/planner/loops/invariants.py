"""Moves in front of a loop the heavy operations that are the same on every step.

A plan computes light ones only once as it is. But a long sum or a large factorization of the
loop's constants, as in `softmax(weights)`, would cost the loop its kernel.
"""

from jaxfuse.planner import limits
from jaxfuse.planner.graph.nodes import Node, Var, producers
from jaxfuse.planner.loops.body import Body, terms_of
from jaxfuse.planner.loops.expansions import SMALL_ONLY
from jaxfuse.planner.read import support
from jaxfuse.planner.read.inline import Inliner
from jaxfuse.planner.rules import RULES


class Invariants:
    """Follows the nodes of a loop's body, and moves to `before` what the heavy ones need.

    They are moved and never copied: a copy could round otherwise, and `y == max(y)` match nothing.
    """

    def __init__(self, loop: Node, before: Inliner) -> None:
        self.before = before
        self._outside = set(loop.inputs)
        self._inside: set[Var] = set()  # the body's own arrays that never change
        self._moved: set[Node] = set()

    def hoist(self, node: Node) -> bool:
        """Moves the node if it is heavy and never changes, and says whether it did."""
        # Only these are sure to end and to do no harm where the loop would not have run them.
        is_plain = node.kind in RULES or node.kind in SMALL_ONLY
        if not is_plain or not all(map(self._never_changes, node.inputs)):
            return False
        self._inside.update(node.outputs)
        if (
            support.objection(node, in_loop=True) is None
            and terms_of(node) <= limits.UNROLLED_TERMS
        ):
            return False
        at_hand = lambda var: var not in self._inside or var.node in self._moved
        for needed in list(producers(node.outputs, lambda n: n.operands, at_hand)):
            self.before.add(needed)
            self._moved.add(needed)
        return True

    def remove_from(self, body: Body) -> None:
        body.nodes[:] = [node for node in body.nodes if node not in self._moved]

    def _never_changes(self, var: Var) -> bool:
        is_constant = var.constant is not None or var in self.before.notes.constants
        return is_constant or var in self._outside or var in self._inside
