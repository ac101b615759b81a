"""The passes in order, and the versions of a loop that they give."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial

from jaxfuse.planner.analyse.facts import Facts, analyse
from jaxfuse.planner.graph import verifier
from jaxfuse.planner.graph.loops import LoopNode
from jaxfuse.planner.graph.nodes import Node, Var
from jaxfuse.planner.read.inline import Notes
from jaxfuse.planner.rewrite.counters import count_by_step
from jaxfuse.planner.rewrite.early_exit import exit_early
from jaxfuse.planner.rewrite.fission import split_off_shared
from jaxfuse.planner.rewrite.hoist import hoist
from jaxfuse.planner.rewrite.memory import leanest
from jaxfuse.planner.rewrite.products import (
    hoist_products,
    products_ahead,
    stack_totals,
    stackable_products,
)
from jaxfuse.planner.rewrite.prune import drop_dead, drop_invariants
from jaxfuse.planner.rewrite.recheck import rechecked
from jaxfuse.planner.rewrite.rewriter import Version
from jaxfuse.planner.rewrite.scatters import reduce_scatters
from jaxfuse.planner.rewrite.seeds import shadow_seeds
from jaxfuse.planner.rewrite.summaries import merges_in, sink_merges, sink_summaries
from jaxfuse.planner.rewrite.tables import Way, sink_tables, tables_in
from jaxfuse.planner.rewrite.totals import Sunk, sink_totals
from jaxfuse.planner.rewrite.traps import trap_ahead, trap_in_any_branch
from jaxfuse.planner.rules.reductions import Reduction, terms_of

SHORTEST_SUNK = 8  # terms of a reduction, below which a thread might as well do it
LARGE_PRODUCT = 512  # elements of its result
MOST_SUNK_VERSIONS = 4


def simplified(loop: LoopNode, used: Sequence[Var], notes: Notes) -> Version:
    """The loop after the passes that always pay, for those of its outputs that are used."""
    version = Version((loop,), loop, tuple(used))
    version = _applied(version, notes, drop_invariants)
    version = _applied(version, notes, shadow_seeds)
    version = _applied(version, notes, count_by_step)
    version = _applied(version, notes, drop_dead, version.results)
    version = _applied(version, notes, hoist)
    version = _applied(version, notes, trap_in_any_branch)
    return _applied(version, notes, trap_ahead)


def with_scatters_reduced(version: Version, notes: Notes) -> Version:
    """Nothing is hoisted afterwards: a mask of all places would be dearer to keep than to make."""
    return _applied(version, notes, reduce_scatters)


def with_lanes_apart(version: Version, facts: Facts, notes: Notes) -> Version:
    """It comes last, as a total that lanes share would keep them in lockstep until it is sunk."""
    version = _applied(version, notes, exit_early, facts)
    return _applied(version, notes, split_off_shared)


def with_products_ahead(version: Version, notes: Notes) -> Iterator[Version]:
    """As it is, and if it has products that need no loop, with those in front of it."""
    yield version
    if products_ahead(version.loop):
        yield _applied(version, notes, hoist_products)


def sunk_versions(plain: Version, facts: Facts, notes: Notes) -> Iterator[Version]:
    """The versions in which lanes no longer meet in some sums and scatters. None has a refusal."""
    tables = [
        [each, *_without_sums(each, analyse(each.loop), notes)]
        for each in _without_tables(plain, notes)
    ]
    versions = [] if _has_refusal(plain) else list(_without_sums(plain, facts, notes))
    if merges_in(plain.loop) and not _has_refusal(plain):
        apart = _applied(plain, notes, sink_merges)
        if _state(apart) != _state(plain):
            versions[:0] = [apart, *_without_sums(apart, analyse(apart.loop), notes)]
    versions = leanest(versions, tables, plain.loop) if tables else versions
    for version in _distinct(versions):
        yield rechecked(version, plain, notes) if version.needs_recheck else version


def _distinct(versions: Iterable[Version]) -> Iterable[Version]:
    """Freeing one more dimension often leaves the loop as it was."""
    found: dict[object, Version] = {}
    for version in versions:
        arrays = (*version.loop.outputs, *(node.output for node in version.loop.operations()))
        found.setdefault(tuple((var.shape, var.dtype) for var in arrays), version)
    return found.values()


def _without_tables(plain: Version, notes: Notes) -> list[Version]:
    if not any(map(tables_in, plain.loop.nest())):
        return []
    ways = Way if any(loop.control.length for loop in plain.loop.nest()) else [Way.SHARE]
    versions = (_applied(plain, notes, sink_tables, way) for way in ways)
    return [each for each in versions if _state(each) != _state(plain) and not _has_refusal(each)]


def _without_sums(version: Version, facts: Facts, notes: Notes) -> Iterator[Version]:
    """Versions with ever more dimensions freed of their reductions, the longest first.

    Which is best is left to the ranking. In the gradient of a selective scan, the sum over 1,536
    channels must leave the loop, while that over 16 states is better done by neighbouring threads.
    """
    lanes = _lanes_under(version.loop, facts)
    extents = {r.extents[n] for r in filter(_is_worth_sinking, lanes) for n in lanes[r]} - {1}
    stackable = stackable_products(version.loop, facts)
    # Even of one sequence, the gradient of a weight matrix is a state far larger than the rest.
    large = frozenset(node for node in stackable if node.output.size >= LARGE_PRODUCT)

    @cache
    def stacked(products: frozenset[Node]) -> Version | None:
        each = _applied(version, notes, stack_totals, products)
        return each if _state(each) != _state(version) else None

    if large and not extents and (each := stacked(large)):
        yield each
    for extent in sorted(extents, reverse=True)[:MOST_SUNK_VERSIONS]:
        # A lane's share of a matrix is as large as the matrix, where its factors are vectors.
        sums = _long_sums(lanes, extent)
        products = large.union(node for node in stackable if node.output in sums)
        if products and (each := stacked(products)):
            left = _long_sums(_lanes_under(each.loop, analyse(each.loop)), extent)
            yield _sunk(each, left, extent, notes)
        if _state(each := _sunk(version, sums, extent, notes)) != _state(version):
            yield each


def _lanes_under(loop: LoopNode, facts: Facts) -> dict[Reduction, list[int]]:
    reductions = (Reduction(node) for node in loop.operations() if terms_of(node))
    return {reduction: facts.lanes_under(reduction) for reduction in reductions}


def _long_sums(lanes: Mapping[Reduction, Sequence[int]], extent: int) -> Sunk:
    sums = (r for r in lanes if r.node.kind in ("reduce_sum", "dot_general"))
    long = {r.node.output: [n for n in lanes[r] if r.extents[n] >= extent] for r in sums}
    return {result: dims for result, dims in long.items() if dims}


def _is_worth_sinking(reduction: Reduction) -> bool:
    """Even over two sequences, if the gradient of a weight matrix would tie them to one team."""
    is_large = reduction.is_product and reduction.node.output.size >= LARGE_PRODUCT
    return reduction.length >= SHORTEST_SUNK or is_large


def _sunk(version: Version, sums: Sunk, extent: int, notes: Notes) -> Version:
    sunk = _applied(version, notes, sink_totals, sums)
    return _applied(sunk, notes, sink_summaries, extent)


def _has_refusal(version: Version) -> bool:
    return any(node.refusal for node in version.loop.operations())


def _state(version: Version) -> set[Var]:
    """What a pass changes if it sinks anything."""
    carried = {carry.current for carry in version.loop.all_carries()}
    return carried.union(y.element for y in version.loop.ys)


def _applied(
    version: Version, notes: Notes, rewrite: Callable[..., None], *args: object
) -> Version:
    """The version after a pass, which takes `args` ahead of the scope and the loop."""
    result = version.rewritten(notes, partial(rewrite, *args))
    read = [*version.results, *(var for node in version.nodes for var in node.sources)]
    given = (var for var in read if var.node not in version.nodes)
    verifier.check(rewrite.__name__, verifier.faults_in(result.nodes, result.results, given))
    return result
