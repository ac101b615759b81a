"""Moves in front of a loop the heavy operations that are the same on every step.

A plan computes light ones only once as it is. But a long sum or a large factorization of the
loop's constants, as in `softmax(weights)`, would cost the loop its kernel.
"""

from jaxfuse.planner import limits, support
from jaxfuse.planner.graph import Node, Var, producers
from jaxfuse.planner.inline import Inliner
from jaxfuse.planner.loops.body import like, terms_of
from jaxfuse.planner.loops.expansions import SMALL_ONLY
from jaxfuse.planner.rules import RULES


class Invariants:
    """Follows the nodes of a loop's body, and copies to `before` what the heavy ones need."""

    def __init__(self, loop: Node, before: Inliner) -> None:
        self.before = before
        self._outside = set(loop.inputs)
        self._inside: set[Var] = set()  # the body's own arrays that never change
        self._copies: dict[Var, Var] = {}

    def hoist(self, node: Node) -> tuple[Var, ...] | None:
        """The arrays that stand for a node's results, or None if it is to stay in the loop."""
        # Only these are sure to end and to do no harm where the loop would not have run them.
        is_plain = node.kind in RULES or node.kind in SMALL_ONLY
        if not is_plain or not all(map(self._never_changes, node.inputs)):
            return None
        self._inside.update(node.outputs)
        if (
            support.objection(node, in_loop=True) is None
            and terms_of(node) <= limits.UNROLLED_TERMS
        ):
            return None
        at_hand = lambda var: var not in self._inside or var in self._copies
        for needed in list(producers(node.outputs, lambda n: n.operands, at_hand)):
            self._copy(needed)
        results = tuple(self._copies[var] for var in node.outputs)
        self._outside.update(results)
        return results

    def _never_changes(self, var: Var) -> bool:
        is_constant = var.constant is not None or var in self.before.notes.constants
        return is_constant or var in self._outside or var in self._inside

    def _copy(self, node: Node) -> None:
        operands = tuple(self._copies.get(var, var) for var in node.operands)
        twin = Node(
            node.primitive, operands, tuple(map(like, node.outputs)), node.eqn.params, node.eqn
        )
        self._copies.update(zip(node.outputs, self.before.add(twin), strict=True))
        rounded = self.before.notes.rounded
        rounded.update([self._copies[var] for var in node.outputs if var in rounded])
