"""The passes in order, and the versions of a loop that they give."""

from collections.abc import Callable, Iterator
from functools import partial

from jaxfuse.planner.analyse.facts import Facts
from jaxfuse.planner.graph import verifier
from jaxfuse.planner.graph.loops import LoopNode
from jaxfuse.planner.read.inline import Notes
from jaxfuse.planner.rewrite.counters import count_by_step
from jaxfuse.planner.rewrite.hoist import hoist
from jaxfuse.planner.rewrite.rewriter import Rewriter, Version
from jaxfuse.planner.rewrite.summaries import sink_summaries
from jaxfuse.planner.rewrite.totals import sink_totals
from jaxfuse.planner.rules.reductions import Reduction, terms_of

SHORTEST_SUNK = 8  # terms of a reduction, below which a thread might as well do it
MOST_SUNK_VERSIONS = 4


def simplified(loop: LoopNode, notes: Notes) -> Version:
    """The loop after the passes that always pay."""
    version = Version((loop,), loop, loop.outputs)
    version = _applied(version, notes, "count_by_step", count_by_step)
    return _applied(version, notes, "hoist", hoist)


def sunk_versions(version: Version, facts: Facts, notes: Notes) -> Iterator[Version]:
    """Versions with ever more dimensions freed of their reductions, the longest first.

    Which is best is left to the ranking. In the gradient of a selective scan, the sum over 1,536
    channels must leave the loop, while that over 16 states is better done by neighbouring threads.
    """
    reductions = [Reduction(node) for node in version.loop.operations() if terms_of(node)]
    lanes = {reduction: facts.lanes_under(reduction) for reduction in reductions}
    extents = {r.extents[n] for r in reductions if r.length >= SHORTEST_SUNK for n in lanes[r]}
    for extent in sorted(extents - {1}, reverse=True)[:MOST_SUNK_VERSIONS]:
        long = {r: [n for n in lanes[r] if r.extents[n] >= extent] for r in reductions}
        sums = (r for r in reductions if long[r] and r.node.kind in ("reduce_sum", "dot_general"))
        totals = partial(sink_totals, {r.node.output: long[r] for r in sums})
        sunk = _applied(version, notes, "sink_totals", totals)
        sunk = _applied(sunk, notes, "sink_summaries", partial(sink_summaries, extent))
        if not all(loop.is_as_written for loop in sunk.loop.nest()):
            yield sunk


def _applied(
    version: Version, notes: Notes, name: str, rewrite: Callable[[Rewriter, LoopNode], object]
) -> Version:
    result = version.rewritten(notes, rewrite)
    given = (var for node in version.nodes for var in node.inputs if var.node not in version.nodes)
    verifier.check(name, verifier.faults_in(result.nodes, result.results, given))
    return result
