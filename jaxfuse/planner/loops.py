"""The stages that each loop goes through: analyse, rewrite, list mappings, rank."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache

from jaxfuse.ir.gpu import Gpu
from jaxfuse.planner.analyse.facts import analyse
from jaxfuse.planner.graph.loops import LoopNode
from jaxfuse.planner.graph.nodes import Graph, Node, Var
from jaxfuse.planner.mapping.candidates import FEW
from jaxfuse.planner.mapping.cost import xla_time
from jaxfuse.planner.mapping.mapping import MappedLoop
from jaxfuse.planner.mapping.rank import Option, choose
from jaxfuse.planner.mapping.search import Search
from jaxfuse.planner.read.inline import Notes
from jaxfuse.planner.read.support import outside_loops, var_of
from jaxfuse.planner.refusal import Cause, Refusal
from jaxfuse.planner.rewrite.recheck import recheck_traps
from jaxfuse.planner.rewrite.rewriter import Rewriter, Version
from jaxfuse.planner.rewrite.versions import (
    added_memory,
    simplified,
    sunk_versions,
    with_lanes_apart,
    with_products_ahead,
    with_scatters_reduced,
)
from jaxfuse.planner.rules.reductions import depends_on_order, terms_of
from jaxfuse.planner.setting import Target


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
                scope.nodes.append(_left_to_xla(loop, found))
    outputs = list(map(scope.now, graph.outputs))
    return replace(graph, nodes=scope.nodes, outputs=outputs, constants=scope.notes.constants)


def _left_to_xla(loop: LoopNode, refusal: Refusal) -> Node:
    kept = {number: var for var, number in loop.written.items()}  # all but the empty ones
    outputs = (kept.get(n) or var_of(var.aval) for n, var in enumerate(loop.eqn.outvars))
    return Node(loop.kind, loop.operands, tuple(outputs), loop.params, loop.eqn, refusal)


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
    plain, gpu = simplified(loop, used, notes), target.gpu
    if found := _refusal_in(plain, but=[Cause.TOO_MANY_PLACES]) or target.refusal:
        return found
    facts_of = cache(analyse)
    xla_us = xla_time(plain.loop, facts_of(plain.loop), gpu)
    search = Search(gpu, xla_us)

    def options_for(version: Version) -> Iterator[Option]:
        for each in with_products_ahead(version, notes):
            apart = with_lanes_apart(each, facts_of(each.loop), notes)
            memory, has_teams = added_memory(apart, plain), not _must_round_alike(apart)
            yield from search.options(apart, facts_of(apart.loop), memory, has_teams)

    def all_options(version: Version) -> list[Option]:
        sunk = sunk_versions(version, facts_of(version.loop), notes)
        listed = [found for each in sunk for found in options_for(each)]
        # A sum over lanes may be one over devices, which a kernel cannot wait for.
        must_sink = target.may_fall_back and any(found.beats(xla_us) for found in listed)
        return listed if _refusal_in(version) or must_sink else [*options_for(version), *listed]

    listed = all_options(plain)
    if (refusal := _refusal_in(plain)) and not listed:
        listed = all_options(with_scatters_reduced(plain, notes))
        if not any(found.beats(xla_us) for found in listed):
            return refusal
    best = choose(listed, xla_us)
    if isinstance(best, Refusal):
        return best
    return _with_lesser_loops(best.mapped(listed, xla_us), xla_us - best.estimate.us, gpu)


def _with_lesser_loops(version: Version, spare_us: float, gpu: Gpu) -> Version | Refusal:
    """Maps those before the main one. Their warps are taken to end after a third of its steps."""
    nodes, has_teams = list(version.nodes), not _must_round_alike(version)
    for number, node in enumerate(nodes):
        if type(node) is LoopNode:
            alone = Version((node,), node, ())
            listed = list(Search(gpu).options(alone, analyse(node), has_teams=has_teams))
            best = choose(listed, 3 * spare_us)
            if isinstance(best, Refusal):
                return best
            nodes[number] = best.mapped(listed, spare_us).loop
    return replace(version, nodes=tuple(nodes))


def _must_round_alike(version: Version) -> bool:
    """Whether a lesser loop decides by a sum of floats how many steps the main one takes.

    A team adds in an order of its own, so one loop could stop before the other is done. Where XLA
    tests the predicate afterwards that only costs time, which long sums make up for.
    """
    loops = [node for node in version.nodes if isinstance(node, LoopNode)]
    deciding = [node for loop in loops[:-1] if loop.control.predicate for node in loop.operations()]
    lengths = [terms_of(node) for node in deciding if depends_on_order(node)]
    is_retested = any(n.refusal and n.refusal.cause is Cause.LAST_LANES for n in version.nodes)
    return bool(lengths) and not (is_retested and max(lengths) > FEW)


def _refusal_in(version: Version, but: Iterable[Cause] = ()) -> Refusal | None:
    """Why no kernel can compute a loop. `but` has the causes that a rewrite may yet remove."""
    for node in version.loop.operations():
        if node.refusal and node.refusal.cause not in but:
            return node.refusal.blaming(node.eqn)
    return None
