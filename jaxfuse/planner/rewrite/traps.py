"""Repeats in front of an inner while loop each of its traps whose test no step changes.

A thread may take no step of that loop, yet hold flags that others need. A false alarm only has XLA
run. It follows `hoist`, which has moved such tests out.
"""

from dataclasses import replace

from jaxfuse.planner.analyse.dependence import live_in
from jaxfuse.planner.graph import kinds
from jaxfuse.planner.graph.loops import Carried, LoopNode
from jaxfuse.planner.graph.nodes import Node
from jaxfuse.planner.rewrite.rewriter import Rewriter


def trap_ahead(scope: Rewriter, loop: LoopNode, is_inner: bool = False) -> None:
    if not loop.has_traps:
        scope.keep(loop)
        return
    body = scope.inner()
    for node in loop.body:
        if isinstance(node, LoopNode):
            trap_ahead(body, node, is_inner=True)
        else:
            body.keep(node)
    may_be_skipped = is_inner and loop.control.predicate
    scope.add_loop(loop, body.nodes, _guarded(scope, loop) if may_be_skipped else None)


def _guarded(scope: Rewriter, loop: LoopNode) -> list[Carried]:
    """The carries, with the traps on a first value that the predicate reads, so that they stay."""
    polled = live_in(loop, loop.control.tests)
    first = min(loop.carries, key=lambda carry: (carry.current not in polled, carry.init.size))
    init = scope.now(first.init)
    traps = {node.inputs[1]: node for node in loop.operations() if node.kind == kinds.TRAP}
    for test in (test for test in traps if test in loop.inputs):
        inputs, init = (init, scope.now(test)), first.current.like()
        scope.nodes.append(Node(kinds.TRAP, inputs, (init,), eqn=traps[test].eqn))
    return [replace(carry, init=init) if carry is first else carry for carry in loop.carries]
