"""Gives each row a team, which holds it through all the work that keeps to that row."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from jaxfuse.ir.gpu import LARGEST_BLOCK, VECTOR_WORDS, Gpu
from jaxfuse.ir.powers import power_above
from jaxfuse.planner import limits
from jaxfuse.planner.graph.loops import LoopNode
from jaxfuse.planner.graph.nodes import Graph, Node
from jaxfuse.planner.mapping.teams import Side, Team, axes_of_sides
from jaxfuse.planner.read import support
from jaxfuse.planner.regions.growth import Region, Room, alone, grown, largest_array
from jaxfuse.planner.regions.layouts import Sequences
from jaxfuse.planner.regions.maps import own_axes, with_map
from jaxfuse.planner.regions.ranking import running_contest
from jaxfuse.planner.regions.strands import is_pointwise, is_running, without_late_ends
from jaxfuse.planner.regions.trees import spread_along
from jaxfuse.planner.rules import Family, family_of
from jaxfuse.planner.rules.indexing import UPDATES
from jaxfuse.planner.rules.reductions import Reduction, has_parts
from jaxfuse.planner.setting import Target

_HELD = (8, 16, 4)  # values of a row for each thread, in the teams that are tried


def row_regions(
    seed: Node, rows: Sequences, nodes: Sequence[Node], gpu: Gpu, growth: int
) -> Iterator[Region]:
    """Ever smaller ones, whose arrays are at most `growth` times the seed's."""
    start, sizes = alone(seed, rows.lanes), set[int]()
    code = gpu.tuning.loop_code_budget * _teams(rows)[0].threads
    values = min(growth * rows.row, max(limits.ROW_VALUES, rows.row))
    # The levels of a tree take the most shared memory, so they are the first to be left out.
    is_no_level = lambda node: _joins_a_row(node) and spread_along(node) is None
    for admits, share in ((_joins_a_row, 2), (is_no_level, 8)):
        region = grown(start, nodes, Room(admits, values, code / share, _is_anchor))
        region = _without_shared_chains(without_late_ends(region, seed, nodes), nodes)
        region = _with_totals(region, nodes)
        if len(region.members) not in sizes:
            sizes.add(len(region.members))
            yield region
    if 1 not in sizes:
        yield start


def with_rows(region: Region, rows: Sequences, graph: Graph, target: Target) -> Graph | None:
    contest = running_contest(filter(_is_anchor, region.members), _teams(rows), target.gpu)
    return with_map(region, graph, target, contest)


def _teams(rows: Sequences) -> list[Team]:
    if rows.length <= limits.SHORT_SEQUENCE:
        return [Team()]
    sizes = (min(power_above(rows.row / held), rows.length, LARGEST_BLOCK) for held in _HELD)
    # Wider stretches save shuffles, but along an odd row they leave gaps in a warp's accesses.
    widths = [VECTOR_WORDS] if rows.length % VECTOR_WORDS == 0 else [2, VECTOR_WORDS]
    return [
        Team((Side(*axes_of_sides(n, 1)[0], width),))
        for n in dict.fromkeys(map(power_above, sizes))
        for width in widths
    ]


def _is_anchor(node: Node) -> bool:
    return is_running(node) or spread_along(node) is not None


def _joins_a_row(node: Node) -> bool:
    if isinstance(node, LoopNode) or node.eqn is None or node.kind in UPDATES:
        return False
    if node.kind == "dot_general" and support.objection(node) is None:
        # A weighted sum does, but a product that uses its factors often is for the tensor cores.
        products = Reduction(node).length * node.output.size
        return products <= limits.REGION_GROWTH * largest_array(node)
    return node.refusal is None or is_running(node)


def _without_shared_chains(region: Region, nodes: Sequence[Node]) -> Region:
    """Less the leading chains that other kernels use too. To recompute them may spare a store."""
    inside, leading = set(region.members), set[Node]()
    for node in region.members:
        is_plain = is_pointwise(node) or not node.inputs or node.kind == "broadcast_in_dim"
        is_first = all(var.node in leading or var.node not in inside for var in node.sources)
        if is_first and (is_plain or family_of(node) is Family.RESHAPE):
            leading.add(node)
    shared: set[Node | None] = set()
    for node in reversed(nodes):
        if node in shared or (node not in inside and node.refusal is None):
            shared.update(leading.intersection(var.node for var in node.sources))
    return replace(region, members=[node for node in region.members if node not in shared])


def _with_totals(region: Region, nodes: Sequence[Node]) -> Region:
    """A sum over all rows then needs one value of each in memory, and not all its terms."""
    inside = set(region.members)
    after = (n for n in nodes if n.inputs and n.inputs[0].node in inside and n not in inside)
    return replace(region, totals=[n for n in after if has_parts(n) and own_axes(region, n)])
