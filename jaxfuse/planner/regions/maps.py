"""Runs a region as a map of one step, which gets its phases and its rank as any loop does."""

from collections.abc import Sequence
from dataclasses import replace

from jax import Array, lax

from jaxfuse import compat
from jaxfuse.planner.analyse.axes import Dimension, Dimensions
from jaxfuse.planner.analyse.facts import analyse
from jaxfuse.planner.graph import kinds
from jaxfuse.planner.graph.loops import LoopNode
from jaxfuse.planner.graph.nodes import Graph, Node, Var
from jaxfuse.planner.mapping.xla_cost import xla_time
from jaxfuse.planner.regions.cutout import Arrays, Cutout, compute
from jaxfuse.planner.regions.growth import Region
from jaxfuse.planner.regions.lanes import lanes_through
from jaxfuse.planner.regions.monoids import monoid_in
from jaxfuse.planner.regions.ranking import Contest
from jaxfuse.planner.rules.reductions import Reduction
from jaxfuse.planner.setting import Target


def with_map(region: Region, graph: Graph, target: Target, contest: Contest) -> Graph | None:
    """The graph with a map in the place of the region, unless XLA would be faster."""
    cutout = Cutout(region, graph, target.platform)
    if not cutout.results:
        return None
    filling = cutout.filling(lambda arrays: _as_map(region, cutout, arrays))
    loop = filling.loop
    if any(node.refusal or node.kind == kinds.TRAP for node in loop.operations()):
        return None
    stacked = [*cutout.stored, *(total.inputs[0] for total in cutout.totals)]
    if (dimensions := _dimensions(loop, region, stacked)) is None:
        return None
    facts = replace(analyse(loop), dimensions=dimensions)
    mapped = contest.winner(loop, facts, target.gpu, xla_time(loop, facts, target.gpu))
    return cutout.filled(filling.with_loop(mapped)) if mapped else None


def own_axes(region: Region, total: Node) -> list[int]:
    """The dimensions of a reduction's terms that lie within a lane."""
    terms = total.inputs[0]
    lanes = region.lanes.get(terms, {})
    return [d for d in Reduction(total).dims if d not in lanes and terms.shape[d] > 1]


def _as_map(region: Region, cutout: Cutout, arrays: Arrays) -> list[Array]:
    """It has the members' own equations, so XLA can run it where shardings do not suit a kernel."""

    def part_of(total: Node) -> Array:
        axes = own_axes(region, total)
        return lax.expand_dims(monoid_in(total).reduce(arrays[total.inputs[0]], axes), axes)

    def step(*_: object) -> tuple[tuple[()], tuple[list[Array], list[Array]]]:
        for node in cutout.members:
            compute(node, arrays)
        return (), ([arrays[var] for var in cutout.stored], [*map(part_of, cutout.totals)])

    _, (stored, parts) = lax.scan(step, (), length=1)
    totals = zip(cutout.totals, parts, strict=True)
    return [
        *(lax.squeeze(y, [0]) for y in stored),
        *(compat.rebind(total.eqn, [lax.squeeze(part, [0])])[0] for total, part in totals),
    ]


def _dimensions(loop: LoopNode, region: Region, stacked: Sequence[Var]) -> Dimensions | None:
    """Only the batch is made of lanes. A thread for each column would factor the matrix again."""
    known = {var: region.lanes.get(var, {}) for var in loop.inputs}
    for y, var in zip(loop.ys, stacked, strict=True):
        known[y.whole] = {d + 1: lane for d, lane in region.lanes.get(var, {}).items()}
    if (lanes := lanes_through(loop, known)) is None:
        return None
    batch = [Dimension(extent) for extent in region.batch]

    def dimension(var: Var, d: int) -> Dimension:
        lane = lanes.get(var, {}).get(d)
        return Dimension(var.shape[d], exchanged_by=loop) if lane is None else batch[lane]

    return {
        var: {d: dimension(var, d) for d, n in enumerate(var.shape) if n > 1}
        for each in loop.nest()
        for var in (*each.defined, *each.outputs)
    }
