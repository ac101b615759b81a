"""Gives a kernel to each running result outside a loop, and to the trees of their gradients.

There are three ways. A team holds each sequence (`rows`), or a thread walks along each beside its
neighbours in memory (`columns`), or pieces go one of those two ways (`long_sequences`).
"""

from collections.abc import Sequence
from itertools import chain

from jaxfuse.ir.gpu import WORD
from jaxfuse.planner import limits
from jaxfuse.planner.graph.nodes import Graph, Node, constant_in
from jaxfuse.planner.refusal import Cause, Refusal, refusal
from jaxfuse.planner.regions.columns import with_columns
from jaxfuse.planner.regions.cutout import Cutout, refused
from jaxfuse.planner.regions.ends import as_reductions
from jaxfuse.planner.regions.layouts import sequences_in, sequences_of
from jaxfuse.planner.regions.long_sequences import cut_into_chunks
from jaxfuse.planner.regions.rows import row_regions, with_rows
from jaxfuse.planner.regions.strands import instructions_in, is_running, strand_from
from jaxfuse.planner.regions.trees import trees_in
from jaxfuse.planner.rules.indexing import SCATTER_OPS
from jaxfuse.planner.rules.running import Running
from jaxfuse.planner.setting import Setting, Target


def map_running(graph: Graph, setting: Setting, target: Target) -> Graph:
    left: set[Node] = set()
    while seed := next((n for n in graph.nodes if is_running(n) and n not in left), None):
        found = target.refusal or _objection(seed, setting) or _with_kernel(seed, graph, target)
        if isinstance(found, Refusal):
            found = refused(graph, seed, found)
            left.add(found.nodes[graph.nodes.index(seed)])
        graph = found
    for axis, pads in () if target.refusal else trees_in(graph.nodes):
        graph = _with_tree(axis, pads, graph, target)
    return graph


def _objection(seed: Node, setting: Setting) -> Refusal | None:
    """XLA has one kernel for a short one, which it merges with the slicing of a loop around it."""
    is_short = Running(seed).length <= limits.SHORT_SEQUENCE
    return refusal(Cause.SLICED_BY_LOOP) if is_short and setting.sliced + setting.stacked else None


def _with_kernel(seed: Node, graph: Graph, target: Target) -> Graph | Refusal:
    """Chunks leave shorter running results, which have their turn later."""
    running, gpu, region = Running(seed), target.gpu, strand_from(seed, graph.nodes)
    is_local = not (target.may_fall_back or seed.is_sharded)
    if is_local and (reduced := as_reductions(region, running, graph, target.platform)):
        return reduced
    sequences = sequences_of(seed, graph.nodes)
    if sequences.suit_teams(gpu, limits.ROW_VALUES):
        regions = row_regions(seed, sequences, graph.nodes, gpu, limits.REGION_GROWTH)
        largest = next(regions)
        if scatter := _scatter_that_absorbs(Cutout(largest, graph, target.platform), seed):
            return Refusal(Cause.MERGES_WITH_CONSUMER, eqn=scatter.eqn)
        mapped = (with_rows(each, sequences, graph, target) for each in chain([largest], regions))
        return next(filter(None, mapped), None) or refusal(Cause.NO_FASTER)
    if not is_local:
        return refusal(Cause.MAY_CROSS_DEVICES)
    strand = Cutout(region, graph, target.platform)
    if not strand.results:
        return refusal(Cause.NO_FASTER)
    if sequences.suit_threads(gpu, instructions_in(strand.members)):
        return with_columns(strand, running, target) or refusal(Cause.NO_FASTER)
    return cut_into_chunks(strand, running, sequences.chunk(gpu))


def _scatter_that_absorbs(cutout: Cutout, seed: Node) -> Node | None:
    """XLA ends a running count within the scatter that it indexes, and so never stores it.

    A kernel that makes words of bytes, as of a mask, spends more on that array than it saves.
    """
    read, stored = (
        {var for var in arrays if 4 * var.size >= seed.output.size and constant_in(var) is None}
        for arrays in (cutout.operands, cutout.stored)
    )
    widens = all(WORD * a.dtype.itemsize <= b.dtype.itemsize for a in read for b in stored)
    readers = [node for node in cutout.others if not stored.isdisjoint(node.sources)]
    are_scatters = all(node.refusal and node.kind in SCATTER_OPS for node in readers)
    is_absorbed = widens and are_scatters and stored.isdisjoint(cutout.graph.outputs)
    return readers[0] if readers and is_absorbed else None


def _with_tree(axis: int, pads: Sequence[Node], graph: Graph, target: Target) -> Graph:
    """A team takes all levels from the longest that it can hold. Longer ones stay plain chains."""
    tried: set[Node] = set()
    longest, growth = limits.ROW_VALUES, limits.REGION_GROWTH
    for seed in (pad for pad in pads if pad not in tried):
        rows = sequences_in(seed.output, axis)
        if rows.row > longest or not rows.suit_teams(target.gpu, longest):
            growth = 1  # or it would grow over that level after all
            continue
        region = next(row_regions(seed, rows, graph.nodes, target.gpu, growth))
        found = with_rows(region, rows, graph, target) if trees_in(region.members) else graph
        if found:
            graph = found
            tried.update(region.members)
        else:
            longest, growth = rows.row // 4, 1
    return graph
