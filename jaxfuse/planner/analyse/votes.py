"""Whether the flags of a vote are the lanes', or the elements of something that lanes share.

A jaxpr does not say which operands a `vmap` has batched, and weights can be as many as the lanes.
So neither the place of a dimension nor its extent makes it theirs.
"""

from collections.abc import Collection, Set

from jaxfuse.ir.dtypes import BOOL
from jaxfuse.planner.analyse.axes import Dimension, Dimensions
from jaxfuse.planner.analyse.dependence import diverging_in, live_in, steering_in
from jaxfuse.planner.analyse.predicates import poll_of
from jaxfuse.planner.graph import kinds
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
    skippable = _skippable(loop, checks, kept)
    of_weights = {c for c in skippable if (own := classes(c.inputs[0])) and not own & lanes}
    return kept | (checks - of_weights)


def divisible_votes(loop: LoopNode) -> set[Var]:
    """Those that are right even where flags that no state flows along are dealt out by extent.

    A poll has been shown to be the lanes'. And any thread may find a trap for all, if none can
    pass it by, and none needs it to end a loop that they all share.
    """
    votes = set(filter(is_vote, loop.operations()))
    if not votes:
        return set()
    steering, polls = steering_in(loop), _polls(loop) & votes
    checks = {vote for vote in votes if vote.output not in steering}
    shared = (x for x in loop.nest() if not x.control.stops_apart and not poll_of(x))
    ending = live_in(loop, (test for each in shared for test in each.control.tests))
    sure = checks - _skippable(loop, checks, votes - checks)
    return {vote.output for vote in polls} | ({vote.output for vote in sure} - ending)


def _polls(loop: LoopNode) -> set[Node]:
    return {poll.reduction for poll in map(poll_of, loop.nest()) if poll}


def _skippable(loop: LoopNode, checks: Set[Node], steering: Collection[Node]) -> set[Node]:
    """The votes of traps that one thread may come to while another does not.

    A vote in front of such a loop is safe, as `hoist` puts a trap there too, but not for a branch.
    """
    diverging = diverging_in(loop, (vote.output for vote in steering), in_lockstep=False)
    parting = [x for x in loop.nest() if x.control.stops_apart or x.control.predicate in diverging]
    if not parting and not steering:
        return set()
    inside = {node for each in parting for node in each.operations()}
    in_branches = {var for n in loop.operations() if n.kind != kinds.TRAP for var in n.inputs}
    return {vote for vote in checks if vote in inside or vote.output in in_branches}
