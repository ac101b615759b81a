"""Lets every thread come to a trap whose flags it may hold for others. It follows `hoist`.

A thread may take no step of an inner while loop, or vote against a branch. A false alarm only has
XLA run. But each thread then tests only its own flags, so all must be able to compute theirs.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from jaxfuse.planner.analyse.checks import Divergence, checks_among, trap_tests_in
from jaxfuse.planner.analyse.dependence import live_in, live_in_step
from jaxfuse.planner.analyse.predicates import polls_in
from jaxfuse.planner.graph import kinds
from jaxfuse.planner.graph.loops import Carried, LoopNode
from jaxfuse.planner.graph.nodes import Node, Var
from jaxfuse.planner.rewrite.hoist import hoist
from jaxfuse.planner.rewrite.rewriter import Rewriter


def trap_in_any_branch(scope: Rewriter, loop: LoopNode) -> None:
    """Where all threads make a check, its trap ignores the branches that they take apart."""
    if guards := _shared_guards(loop) if loop.has_traps else {}:
        hoist(scope, scope.inner().add_nest(loop, partial(_add_with_guard, guards)))
    else:
        scope.keep(loop)


def _shared_guards(loop: LoopNode) -> dict[Node, Var | None]:
    """For such tests, `verdict & enabled`, what is left of `enabled`."""
    checks = checks_among(loop, loop.votes)
    divergence = Divergence(loop, (loop.votes | polls_in(loop)) - checks)
    in_branches = [each for each in loop.nest() if each.control.enabled]
    skipped = {var for each in in_branches for var in each.outputs}  # stale in some threads
    made_by_some = (each.votes for each in (*divergence.left_apart, *in_branches))
    verdicts = {
        check.output
        for check in divergence.skippable(checks).difference(*made_by_some)
        if check.inputs[0].shape and skipped.isdisjoint(live_in_step(loop, check.inputs))
    }
    in_parted_steps = (inner.defined for each in divergence.left_apart for inner in each.nest())
    unshared = divergence.diverging.union(*in_parted_steps)

    def shared_part(enabled: Var) -> Var | None:
        """That of a nested branch is `taken & enabled` again."""
        if enabled not in unshared:
            return enabled
        node = enabled.node
        return shared_part(node.inputs[1]) if node and node.kind == "and" else None

    tests = (test.node for test in trap_tests_in(loop) if test.node and test.node.kind == "and")
    return {test: shared_part(test.inputs[1]) for test in tests if test.inputs[0] in verdicts}


def _add_with_guard(guards: Mapping[Node, Var | None], body: Rewriter, node: Node) -> None:
    if node not in guards:
        body.keep(node)
    elif guard := guards[node]:
        copy = body.copy(node)
        body.nodes[-1] = replace(copy, inputs=(copy.inputs[0], body.now(guard)))
    else:
        body.replaced[node.output] = node.inputs[0]


def trap_ahead(scope: Rewriter, loop: LoopNode, is_inner: bool = False) -> None:
    """Repeats in front of an inner while loop each of its traps whose test no step changes."""
    if not loop.has_traps:
        scope.keep(loop)
        return
    body = scope.body_of(loop, partial(trap_ahead, is_inner=True))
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
