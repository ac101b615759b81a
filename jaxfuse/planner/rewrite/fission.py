"""Gives a loop of its own to a large array that lanes share and that none of them needs.

The times of fixed steps are one, if all are saved. Each thread would have to keep a copy, since it
reads back what it writes and cannot wait for the others.
"""

from dataclasses import replace

from jaxfuse.planner import limits
from jaxfuse.planner.analyse.axes import Role, dimensions_in
from jaxfuse.planner.analyse.dependence import live_in
from jaxfuse.planner.analyse.slices import slices_in
from jaxfuse.planner.graph import kinds
from jaxfuse.planner.graph.loops import LoopNode
from jaxfuse.planner.graph.nodes import Var
from jaxfuse.planner.graph.votes import is_vote
from jaxfuse.planner.rewrite.contract import PRODUCTS
from jaxfuse.planner.rewrite.prune import drop_dead
from jaxfuse.planner.rewrite.rewriter import Rewriter


def split_off_shared(scope: Rewriter, loop: LoopNode) -> None:
    if not (shared := _shared_results(loop)):
        scope.keep(loop)
        return
    for results in (shared, [var for var in loop.used if var not in shared]):
        part = Rewriter(scope.notes)
        copy = copied(part.inner(), loop)
        drop_dead(map(part.now, results), part, copy)
        scope.nodes += part.nodes
        scope.replaced |= {var: part.now(var) for var in results}


def _shared_results(loop: LoopNode) -> list[Var]:
    slices = slices_in(loop)
    large = [
        carry
        for carry in loop.carries
        if carry.is_used and carry in slices and carry.final.nbytes > limits.COMMON_CARRY_BYTES
    ]
    # Each part would lose some traps, and a while loop may have nothing else to end it.
    if not large or (loop.has_traps and loop.has_while):
        return []
    dimensions = dimensions_in(loop, slices, loop.votes)
    of_lanes = {
        v for v, dims in dimensions.items() if any(d.role is Role.BATCH for d in dims.values())
    }
    # Only the last loop's threads vote, and only its traps are heeded.
    of_lanes.update(n.output for n in loop.operations() if is_vote(n) or n.kind == kinds.TRAP)
    shared = [carry for carry in large if of_lanes.isdisjoint(live_in(loop, [carry.final]))]
    rest = set(loop.used).difference(carry.final for carry in shared)
    needed = live_in(loop, rest)
    apart = [carry.final for carry in shared if carry.current not in needed]
    return apart if of_lanes.intersection(rest) else []


def copied(scope: Rewriter, loop: LoopNode) -> LoopNode:
    """A copy with arrays of its own, which rounds alike whatever is pruned from it."""
    scope.replaced |= {var: var.like() for var in loop.state}
    body = scope.inner()
    for node in loop.body:
        if isinstance(node, LoopNode):
            copied(body, node)
        else:
            for var, copy in zip(node.outputs, body.copy(node).outputs, strict=True):
                copy.is_named |= node.kind in PRODUCTS and loop.read[var] > 1
    carries = [replace(carry, current=scope.now(carry.current)) for carry in loop.carries]
    control = replace(loop.control, count=scope.now(loop.control.count))
    return scope.add_loop(loop, body.nodes, carries, control=control)
