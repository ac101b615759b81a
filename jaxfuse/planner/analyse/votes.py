"""Whether the flags of a vote are the lanes', or the elements of something that lanes share.

A jaxpr does not say which operands a `vmap` has batched, and weights can be as many as the lanes.
So neither the place of a dimension nor its extent makes it theirs.
"""

from collections.abc import Collection, Mapping, Set
from dataclasses import dataclass
from functools import cached_property

from jaxfuse.ir.dtypes import BOOL
from jaxfuse.planner.analyse.axes import Dimension, Dimensions, Role, dimensions_in
from jaxfuse.planner.analyse.checks import Divergence, checks_among
from jaxfuse.planner.analyse.dependence import diverging_in, live_in
from jaxfuse.planner.analyse.masks import is_masked, looks_masked
from jaxfuse.planner.analyse.predicates import poll_of, polls_in
from jaxfuse.planner.analyse.slices import Slices
from jaxfuse.planner.graph.loops import Carried, LoopNode
from jaxfuse.planner.graph.nodes import Node, Var


def possible_votes(
    loop: LoopNode, slices: Mapping[Carried, Slices], dimensions: Dimensions
) -> tuple[set[Node], set[Node]]:
    """The votes for which a library's word is trusted, and the polls that are proved masked."""
    trusted, proved = set(loop.votes), set[Node]()
    for each in loop.nest():
        poll = poll_of(each)
        # A library may also vote over the elements of one problem, or of an array that all share.
        if not poll or (poll.reduction in trusted and looks_masked(each, poll, dimensions, slices)):
            continue
        trusted.discard(poll.reduction)
        if is_masked(each, poll, dimensions):
            proved.add(poll.reduction)
    return _over_lanes(loop, trusted | proved, dimensions) - proved, proved


def leaks(
    loop: LoopNode,
    slices: Mapping[Carried, Slices],
    votes: Set[Node],
    harmless: Set[Node],
    in_lockstep: bool = False,
) -> bool:
    """Whether a result that threads share would depend on how each of them votes."""
    diverging = diverging_in(loop, (vote.output for vote in votes), in_lockstep) & set(loop.used)
    if not diverging:
        return False
    dimensions = dimensions_in(loop, slices, votes | harmless)
    for flags in (vote.inputs[0] for vote in votes):
        for d, extent in enumerate(flags.shape):
            lanes = dimensions.get(flags, {}).get(d)
            if extent == 1 or (lanes and lanes.role is not Role.BATCH):
                continue
            for result in diverging:
                own = dimensions[result].values()
                alike = (found for found in own if found.role is Role.BATCH)
                if not (lanes in own if lanes else any(found.extent == extent for found in alike)):
                    return True
    return False


def divisible_votes(loop: LoopNode) -> set[Var]:
    """Those that are right even where flags that no state flows along are dealt out by extent.

    A poll has been shown to be the lanes'. And any thread may find a trap for all, if none can
    pass it by, and none needs it to end a loop that they all share.
    """
    if not (votes := loop.votes):
        return set()
    checks, polls = checks_among(loop, votes), polls_in(loop) & votes
    shared = (x for x in loop.nest() if not x.control.stops_apart and not poll_of(x))
    ending = live_in(loop, (test for each in shared for test in each.control.tests))
    sure = checks - Divergence(loop, votes - checks).skippable(checks)
    return {vote.output for vote in polls} | ({vote.output for vote in sure} - ending)


def _over_lanes(loop: LoopNode, votes: Collection[Node], dimensions: Dimensions) -> set[Node]:
    """Those of some votes that can stay votes. The polls among them must have been shown to."""
    lanes = _Lanes(
        {each: _classes(dimensions, *_masks(each, votes)) for each in loop.nest()},
        {each: _classes(dimensions, *_carried_flags(each, votes)) for each in loop.nest()},
    )
    checks = checks_among(loop, votes)
    kept = {v for v in votes if v not in checks and _classes(dimensions, *v.inputs) <= lanes.all}
    return kept | (checks - _shared_checks(loop, checks, kept, lanes, dimensions))


@dataclass(frozen=True)
class _Lanes:
    """For each loop of a nest, the dimensions by which it stops, and along which it has flags."""

    stops_by: Mapping[LoopNode, Set[Dimension]]
    flagged: Mapping[LoopNode, Set[Dimension]]

    @cached_property
    def all(self) -> set[Dimension]:
        return set[Dimension]().union(*self.stops_by.values(), *self.flagged.values())


def _shared_checks(
    loop: LoopNode, checks: Set[Node], votes: Set[Node], lanes: _Lanes, dimensions: Dimensions
) -> set[Node]:
    """Those that a thread may pass by, and in which a lane may test weights, or all lanes."""
    divergence = Divergence(loop, votes)
    at_risk = divergence.skippable(checks)
    # Of the lanes, those along which threads can go different ways.
    apart = _classes(dimensions, *(v.inputs[0] for v in votes)).union(*lanes.stops_by.values())
    parts_by = {each: lanes.stops_by[each] or apart for each in divergence.left_apart}
    in_whiles = {each: along for each, along in lanes.flagged.items() if each.control.predicate}
    surely_own, likely_own = (_followed(at_risk, x, dimensions) for x in (parts_by, in_whiles))

    def is_shared(check: Node) -> bool:
        found = _classes(dimensions, *check.inputs)
        of_weights = bool(found) and found.isdisjoint(apart)
        # A loop outside the `vmap` can carry flags too, so they do not outweigh one that stops.
        stopping = (by for each, by in lanes.stops_by.items() if check in each.votes)
        own = surely_own[check] | likely_own[check].difference(*stopping)
        return of_weights or not found & apart <= own

    return set(filter(is_shared, at_risk))


def _followed(
    checks: Set[Node], lanes_of: Mapping[LoopNode, Set[Dimension]], dimensions: Dimensions
) -> dict[Node, set[Dimension]]:
    """For each check, the lanes of the loops around it whose state its flags follow."""
    followed = {check: set[Dimension]() for check in checks}
    for loop, lanes in lanes_of.items():
        if lanes and (inside := checks & loop.votes):
            state = (c.current for c in loop.carries if _classes(dimensions, c.current) & lanes)
            varying = diverging_in(loop, state, in_lockstep=False)
            for check in (check for check in inside if check.inputs[0] in varying):
                followed[check] |= lanes
    return followed


def _carried_flags(loop: LoopNode, votes: Collection[Node]) -> list[Var]:
    shapes = {vote.inputs[0].shape for vote in votes}
    carried = (carry.current for carry in loop.carries)
    return [var for var in carried if var.dtype == BOOL and var.shape in shapes]


def _masks(loop: LoopNode, votes: Collection[Node]) -> list[Var]:
    """The arrays that say which lanes take another step."""
    poll = poll_of(loop)
    return [*loop.control.tests, *([poll.flags] if poll and poll.reduction in votes else [])]


def _classes(dimensions: Dimensions, *arrays: Var) -> set[Dimension]:
    return {found for var in arrays for found in dimensions.get(var, {}).values()}
