"""Whether the flags of a vote are the lanes', or the elements of something that lanes share.

A jaxpr does not say which operands a `vmap` has batched, and weights can be as many as the lanes.
So neither the place of a dimension nor its extent makes it theirs.
"""

from collections.abc import Collection

from jaxfuse.ir.dtypes import BOOL
from jaxfuse.planner.analyse.axes import Dimension, Dimensions
from jaxfuse.planner.analyse.dependence import live_in, steering_in
from jaxfuse.planner.analyse.predicates import poll_of
from jaxfuse.planner.graph.loops import LoopNode
from jaxfuse.planner.graph.nodes import Node, Var
from jaxfuse.planner.graph.votes import is_vote


def over_lanes(loop: LoopNode, votes: Collection[Node], dimensions: Dimensions) -> set[Node]:
    """Those of some votes that can stay votes. The polls among them must have been shown to.

    Lanes are the dimensions by which some loop stops, or along which it carries such flags.
    """
    polls = _polls(loop).intersection(votes)
    masks = [
        *(vote.inputs[0] for vote in polls),
        *(t for x in loop.nest() for t in x.control.tests),
    ]
    shapes = {vote.inputs[0].shape for vote in votes}
    carried = (carry.current for each in loop.nest() for carry in each.carries)
    masks += (var for var in carried if var.dtype == BOOL and var.shape in shapes)

    def classes(var: Var) -> set[Dimension]:
        return set(dimensions.get(var, {}).values())

    lanes, steering = set[Dimension]().union(*map(classes, masks)), steering_in(loop)
    checks = {vote for vote in votes if vote.output not in steering}
    kept = {vote for vote in votes if vote not in checks and classes(vote.inputs[0]) <= lanes}
    if not _part_ways(loop, bool(kept)):
        return checks
    return kept | {c for c in checks if not (own := classes(c.inputs[0])) or own & lanes}


def divisible_votes(loop: LoopNode) -> set[Var]:
    """Those that are right even where flags that no state flows along are dealt out by extent.

    A poll has been shown to be the lanes'. And any thread may find a trap for all, if none can
    pass it by, and none needs it to end a loop.
    """
    votes = {node.output for node in loop.operations() if is_vote(node)}
    if not votes:
        return votes
    polls = {poll.output for poll in _polls(loop)}
    if _part_ways(loop, not votes.isdisjoint(steering_in(loop))):
        return votes & polls
    return votes - live_in(loop, (test for each in loop.nest() for test in each.control.tests))


def _polls(loop: LoopNode) -> set[Node]:
    return {poll.reduction for poll in map(poll_of, loop.nest()) if poll}


def _part_ways(loop: LoopNode, by_vote: bool) -> bool:
    """Whether one thread may come to a trap that another does not."""
    return by_vote or any(each.control.stops_apart for each in loop.nest())
