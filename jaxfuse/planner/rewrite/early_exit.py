"""Lets each thread leave a loop that runs while any lane is active, once its own lanes are done.

That gives a lane its result if the steps that it skips would leave it as it is. A library says so
by voting and masking, and of other loops `analyse.masks` may prove it. Where neither holds, or
where a result that lanes share would depend on a thread's votes, the loop runs in `lockstep`.
"""

from collections.abc import Collection

from jaxfuse.planner.analyse.axes import Role, dimensions_in
from jaxfuse.planner.analyse.dependence import diverging_in
from jaxfuse.planner.analyse.masks import is_masked, looks_masked
from jaxfuse.planner.analyse.predicates import poll_of
from jaxfuse.planner.analyse.slices import slices_in
from jaxfuse.planner.analyse.votes import over_lanes
from jaxfuse.planner.graph.loops import LoopNode
from jaxfuse.planner.graph.nodes import Node
from jaxfuse.planner.graph.votes import as_reduction, as_vote, is_vote
from jaxfuse.planner.read.inline import Notes
from jaxfuse.planner.rewrite.lockstep import can_run_in_lockstep, run_in_lockstep
from jaxfuse.planner.rewrite.rewriter import Rewriter


def exit_early(scope: Rewriter, loop: LoopNode) -> None:
    polls = {each: poll for each in loop.nest() if (poll := poll_of(each))}
    votes = set(filter(is_vote, loop.operations()))
    if not polls and not votes:
        scope.keep(loop)
        return
    slices = slices_in(loop)
    dimensions = dimensions_in(loop, slices)
    # A library may also vote over the elements of one problem, or of an array that all share.
    for each, poll in polls.items():
        if poll.reduction in votes and not looks_masked(each, poll, dimensions, exempt=slices):
            votes.remove(poll.reduction)
    plain = {each: poll for each, poll in polls.items() if poll.reduction not in votes}
    proved = {poll.reduction for each, poll in plain.items() if is_masked(each, poll, dimensions)}
    votes = over_lanes(loop, votes | proved, dimensions) - proved
    own = {polls[loop].reduction} if loop in polls else set()
    if own <= votes | proved and not _leak(loop, votes, proved):
        _with_votes(votes | proved, scope, loop)
        return
    in_lockstep = loop in polls and can_run_in_lockstep(loop, polls[loop])
    inner = set() if _leak(loop, votes - own, proved | own, in_lockstep) else votes - own
    if in_lockstep:
        run_in_lockstep(scope, _with_votes(inner | proved | own, scope.inner(), loop))
    else:
        _with_votes(inner | proved, scope, loop)


def _leak(
    loop: LoopNode, votes: Collection[Node], harmless: Collection[Node], in_lockstep: bool = False
) -> bool:
    """Whether a result that threads share would depend on how each of them votes."""
    diverging = diverging_in(loop, (vote.output for vote in votes), in_lockstep) & set(loop.used)
    if not diverging:
        return False
    scope = Rewriter(Notes())
    trial = _with_votes({*votes, *harmless}, scope, loop)
    dimensions = dimensions_in(trial, slices_in(trial))
    for flags in (scope.now(vote.inputs[0]) for vote in votes):
        for d, extent in enumerate(flags.shape):
            lanes = dimensions.get(flags, {}).get(d)
            if extent == 1 or (lanes and lanes.role is not Role.BATCH):
                continue
            for result in diverging:
                own = dimensions[scope.now(result)].values()
                alike = (found for found in own if found.role is Role.BATCH)
                if not (lanes in own if lanes else any(found.extent == extent for found in alike)):
                    return True
    return False


def _with_votes(votes: Collection[Node], scope: Rewriter, loop: LoopNode) -> LoopNode:
    """Adds the loop with just these reductions as votes."""
    body = scope.inner()
    for node in loop.body:
        if isinstance(node, LoopNode):
            _with_votes(votes, body, node)
        elif (node in votes) != is_vote(node):
            copy = body.copy(node)
            body.nodes[-1] = as_vote(copy) if node in votes else as_reduction(copy)
        else:
            body.keep(node)
    return scope.add_loop(loop, body.nodes)
