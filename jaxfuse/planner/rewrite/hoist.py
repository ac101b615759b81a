"""Moves in front of a loop what is the same on every step.

Light work is inlined into the loop's kernel again, ahead of the steps. Heavy work, such as the sum
in `softmax(weights)` or a large factorization, would otherwise cost the loop its kernel. Nodes are
moved and never copied: a copy could round otherwise, and `y == max(y)` match nothing.
"""

from functools import partial

from jaxfuse.planner import limits
from jaxfuse.planner.analyse.invariance import computed_from, varying
from jaxfuse.planner.graph.loops import LoopNode
from jaxfuse.planner.graph.nodes import Node
from jaxfuse.planner.read.loops import is_harmless
from jaxfuse.planner.read.support import objection_outside_loops
from jaxfuse.planner.rewrite.rewriter import Rewriter
from jaxfuse.planner.rules.reductions import terms_of


def hoist(scope: Rewriter, loop: LoopNode, is_inner: bool = False) -> None:
    draft = scope.draft(loop, scope.body_of(loop, partial(hoist, is_inner=True)))
    changing = varying(draft, pinned=(node for node in draft.body if not is_harmless(node)))
    moved = [node for node in draft.body if node.outputs and changing.isdisjoint(node.outputs)]
    if not is_inner:
        moved = _worth_moving(draft, moved)
    scope.nodes += moved
    gone = set(moved)
    scope.add_loop(draft, [node for node in draft.body if node not in gone])


def _worth_moving(loop: LoopNode, invariant: list[Node]) -> list[Node]:
    """A short sum or a small product stays, with what uses it: outside, it would take a launch."""
    heavy = [node for node in invariant if node.refusal or terms_of(node) > limits.LONG_SUM]
    needed = set(loop.makers(var for node in heavy for var in node.outputs))
    small = (node for node in invariant if terms_of(node) or objection_outside_loops(node))
    staying = computed_from(
        invariant, (v for node in small if node not in needed for v in node.outputs)
    )
    return [node for node in invariant if staying.isdisjoint(node.outputs)]
