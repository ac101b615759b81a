"""Gives each loop of a graph the fastest of its options, or leaves it to XLA."""

import math
from collections.abc import Sequence
from dataclasses import replace

from jaxfuse.ir.gpu import LOCAL_BYTES, Gpu
from jaxfuse.ir.values import extent_of
from jaxfuse.planner.analyse.facts import analyse
from jaxfuse.planner.chunks.split import split_over_time
from jaxfuse.planner.graph.loops import LoopNode
from jaxfuse.planner.graph.nodes import Graph, Node, Var
from jaxfuse.planner.listing import list_options, must_round_alike
from jaxfuse.planner.mapping.mapping import MappedLoop
from jaxfuse.planner.mapping.rank import choose
from jaxfuse.planner.mapping.search import Search
from jaxfuse.planner.mapping.xla_cost import gains_in_pairs, xla_time_around
from jaxfuse.planner.read.inline import Notes
from jaxfuse.planner.read.support import outside_loops, var_of
from jaxfuse.planner.refusal import Cause, Refusal
from jaxfuse.planner.rewrite.recheck import recheck_traps
from jaxfuse.planner.rewrite.rewriter import Rewriter, Version
from jaxfuse.planner.setting import Target

_SPLIT_DOUBT = 2  # XLA's time is taken at the low end, and kernels in its loop wait for the host


def map_loops(graph: Graph, target: Target) -> Graph:
    """The graph with each loop mapped, or left to XLA as it was written."""
    scope = Rewriter(Notes(dict(graph.constants), graph.donated, target.platform))
    read = {*graph.outputs, *(v for node in graph.nodes for v in node.sources)}
    for node in graph.nodes:
        loop = scope.keep(node)
        if not isinstance(loop, LoopNode):
            continue
        scope.nodes.pop()
        used = [new for old, new in zip(node.outputs, loop.outputs, strict=True) if old in read]
        match map_loop(loop, used, scope.notes, target):
            case Version() as mapped:
                _add(scope, loop, used, mapped)
            case Refusal() as found:
                scope.nodes.append(_left_to_xla(loop, found, target.gpu))
    outputs = list(map(scope.now, graph.outputs))
    return replace(graph, nodes=scope.nodes, outputs=outputs, constants=scope.notes.constants)


def _left_to_xla(loop: LoopNode, refusal: Refusal, gpu: Gpu) -> Node:
    kept = {number: var for var, number in loop.written.items()}  # all but the empty ones
    outputs = (kept.get(n) or var_of(var.aval) for n, var in enumerate(loop.eqn.outvars))
    is_stencil = refusal.cause is Cause.COUPLED_LANES and loop.params.get("unroll") == 1
    params = (
        {**loop.params, "unroll": 2} if is_stencil and gains_in_pairs(loop, gpu) else loop.params
    )
    return Node(loop.kind, loop.operands, tuple(outputs), params, loop.eqn, refusal)


def _add(scope: Rewriter, written: LoopNode, used: Sequence[Var], mapped: Version) -> None:
    scope.nodes += map(outside_loops, mapped.nodes)
    results: Sequence[Var] = mapped.results
    if isinstance(mapped.loop, MappedLoop) and (trapped := mapped.loop.trapped):
        numbered = {written.written[var]: result for var, result in zip(used, results, strict=True)}
        results = recheck_traps(trapped, scope, written, numbered)
    scope.replaced.update(zip(used, results, strict=True))


def map_loop(
    loop: LoopNode, used: Sequence[Var], notes: Notes, target: Target
) -> Version | Refusal:
    """The fastest version of a loop with its mapping, or why XLA is to keep it."""
    listing, gpu = list_options(loop, used, notes, target), target.gpu
    if isinstance(listing, Refusal):
        return listing
    if split := split_over_time(listing.options, listing.xla_us, notes, target):
        return split
    best = choose(listing.options, listing.xla_us)
    if isinstance(best, Refusal):
        return best
    if _holds_sequences(loop, extent_of(best.phased.mapping.lanes)):
        inner_us = _inner_scans_time(loop, notes, target)
        split_us = xla_time_around(listing.loop, listing.facts, gpu, inner_us)
        if _SPLIT_DOUBT * split_us < listing.least_us:
            return Refusal(Cause.INNER_SCANS_FASTER)
    mapped = best.mapped(listing.options, listing.xla_us)
    return _with_lesser_loops(mapped, listing.xla_us - best.estimate.us, gpu)


def _inner_loops(loop: LoopNode) -> list[LoopNode]:
    return [node for node in loop.body if isinstance(node, LoopNode) and not node.is_decomposed]


def _holds_sequences(loop: LoopNode, problems: int) -> bool:
    """Whether a nest of plain scans has long `ys` within a step, as a scan over layers does."""
    inner = _inner_loops(loop)
    is_plain = all(each.control.length for each in inner) and not (loop.votes or loop.has_traps)
    return is_plain and sum(y.whole.nbytes for x in inner for y in x.ys) > problems * LOCAL_BYTES


def _inner_scans_time(loop: LoopNode, notes: Notes, target: Target) -> float:
    """Of one step's scans, as kernels of their own."""
    us = 0.0
    for scan in _inner_loops(loop):
        listing = list_options(scan, [v for v in scan.outputs if v in loop.read], notes, target)
        if isinstance(listing, Refusal):
            return math.inf
        us += target.gpu.launch_us + listing.least_us
    return us


def _with_lesser_loops(version: Version, spare_us: float, gpu: Gpu) -> Version | Refusal:
    """Maps those before the main one. Their warps are taken to end after a third of its steps."""
    nodes, has_teams = list(version.nodes), not must_round_alike(version)
    for number, node in enumerate(nodes):
        if type(node) is LoopNode:
            alone = Version((node,), node, ())
            listed = list(Search(gpu).options(alone, analyse(node), has_teams=has_teams))
            best = choose(listed, 3 * spare_us)
            if isinstance(best, Refusal):
                return best
            nodes[number] = best.mapped(listed, spare_us).loop
    return replace(version, nodes=tuple(nodes))
