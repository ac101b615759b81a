"""Lists the mappings of a loop: for each team that could run it, unrolled and with inner loops."""

import math
from collections.abc import Iterator, Sequence

from jaxfuse.ir.gpu import Gpu
from jaxfuse.ir.values import extent_of
from jaxfuse.planner import limits
from jaxfuse.planner.analyse.facts import Facts
from jaxfuse.planner.graph.loops import LoopNode
from jaxfuse.planner.mapping.layout import LaneChoice, Layout
from jaxfuse.planner.mapping.mapping import Mapping
from jaxfuse.planner.mapping.storage import carried_values, placements, shortest_unrolled
from jaxfuse.planner.mapping.team_sizes import teams_for
from jaxfuse.planner.mapping.teams import Team
from jaxfuse.planner.rules.reductions import Reduction, terms_of


def candidates(
    loop: LoopNode, facts: Facts, gpu: Gpu, teams: Sequence[Team] = ()
) -> Iterator[Mapping]:
    """One thread comes first. Each is a proposal, which `phases` works out and checks."""
    swept = {
        node.output: {n: found for n, found in enumerate(facts.swept_by(Reduction(node))) if found}
        for node in loop.operations()
        if terms_of(node)
    }
    for layout in _layouts(loop, facts):
        extents = [axis.extent for axis in layout.lanes]
        for team in teams or (Team(), *teams_for(loop, facts, layout.coordinate, extents, gpu)):
            for longest in (math.inf, shortest_unrolled(layout, team)):
                state = placements(layout, team, longest)
                yield Mapping(team, layout.lanes, layout.steps, state, longest, swept, layout.votes)


def _layouts(loop: LoopNode, facts: Facts) -> Iterator[Layout]:
    """The other choices of lanes are only worth a try if a thread would have a large state."""
    yield (frugal := Layout(loop, facts, LaneChoice.FRUGAL))
    if carried_values(frugal) <= 2 * limits.FEW_VALUES:
        return
    if not frugal.of_state.issuperset(frugal.widest):
        yield Layout(loop, facts, LaneChoice.STATE_ONLY)
    wide = Layout(loop, facts, LaneChoice.ALL)
    if extent_of(wide.lanes) > extent_of(frugal.lanes):
        yield wide
    if frugal.repeats_its_largest_carry():
        yield Layout(loop, facts, LaneChoice.NONE)
