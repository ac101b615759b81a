"""Lets each thread leave a loop that runs while any lane is active, once its own lanes are done.

That gives a lane its result if the steps that it skips would leave it as it is. A library says so
by voting and masking, and of other loops `analyse.masks` may prove it. Where neither holds, or
where a result that lanes share would depend on a thread's votes, the loop runs in `lockstep`.
"""

from collections.abc import Collection

from jaxfuse.planner.analyse.facts import Facts
from jaxfuse.planner.analyse.predicates import poll_of, polls_in
from jaxfuse.planner.analyse.votes import leaks, possible_votes
from jaxfuse.planner.graph.loops import LoopNode
from jaxfuse.planner.graph.nodes import Node
from jaxfuse.planner.graph.votes import as_reduction, as_vote, is_vote
from jaxfuse.planner.rewrite.lockstep import can_run_in_lockstep, run_in_lockstep
from jaxfuse.planner.rewrite.rewriter import Rewriter


def exit_early(facts: Facts, scope: Rewriter, loop: LoopNode) -> None:
    if not loop.votes and not polls_in(loop):
        scope.keep(loop)
        return
    trusted, proved = possible_votes(loop, facts.slices, facts.dimensions)
    poll = poll_of(loop)
    own = {poll.reduction} if poll else set()
    if own <= trusted | proved and not leaks(loop, facts.slices, trusted, proved):
        _with_votes(trusted | proved, scope, loop)
        return
    in_lockstep = poll is not None and can_run_in_lockstep(loop, poll)
    inner = trusted - own
    if leaks(loop, facts.slices, inner, proved | own, in_lockstep):
        inner = set()
    if in_lockstep:
        run_in_lockstep(scope, _with_votes(inner | proved | own, scope.inner(), loop))
    else:
        _with_votes(inner | proved, scope, loop)


def _with_votes(votes: Collection[Node], scope: Rewriter, loop: LoopNode) -> LoopNode:
    """Adds the loop with just these reductions as votes."""

    def add(body: Rewriter, node: Node) -> None:
        if (node in votes) == is_vote(node):
            body.keep(node)
        else:
            copy = body.copy(node)
            body.nodes[-1] = as_vote(copy) if node in votes else as_reduction(copy)

    return scope.add_nest(loop, add)
