"""Lets every thread come to a trap whose flags it may hold for others. It follows `hoist`.

A thread may take no step of an inner while loop, or vote against a branch. Both passes only widen
when a trap is taken, and a false alarm only has XLA run.
"""

from collections.abc import Set
from dataclasses import replace

from jaxfuse.planner.analyse.checks import (
    checks_among,
    parting_in,
    skippable,
    swayed_by,
    trap_tests_in,
)
from jaxfuse.planner.analyse.dependence import live_in
from jaxfuse.planner.analyse.predicates import polls_in
from jaxfuse.planner.graph import kinds
from jaxfuse.planner.graph.loops import Carried, LoopNode
from jaxfuse.planner.graph.nodes import Node
from jaxfuse.planner.rewrite.rewriter import Rewriter


def trap_in_any_branch(scope: Rewriter, loop: LoopNode) -> None:
    """Where all threads make a check, its trap no longer asks whether its branch is taken."""
    if not loop.has_traps:
        scope.keep(loop)
        return
    checks = checks_among(loop, loop.votes)
    swayed = swayed_by(loop, (loop.votes | polls_in(loop)) - checks)
    made_by_some = (each.votes for each in parting_in(loop, swayed))
    made_by_all = skippable(loop, checks, swayed).difference(*made_by_some)
    verdicts = {check.output for check in made_by_all if check.inputs[0].shape}
    tests = (test.node for test in trap_tests_in(loop) if test.node and test.node.kind == "and")
    _without_branches({test for test in tests if test.inputs[0] in verdicts}, scope, loop)


def _without_branches(tests: Set[Node], scope: Rewriter, loop: LoopNode) -> None:
    """Each of these is `verdict & enabled`."""
    body = scope.inner()
    for node in loop.body:
        if isinstance(node, LoopNode):
            _without_branches(tests, body, node)
        elif node in tests:
            scope.replaced[node.output] = node.inputs[0]
        else:
            body.keep(node)
    scope.add_loop(loop, body.nodes)


def trap_ahead(scope: Rewriter, loop: LoopNode, is_inner: bool = False) -> None:
    """Repeats in front of an inner while loop each of its traps whose test no step changes."""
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
