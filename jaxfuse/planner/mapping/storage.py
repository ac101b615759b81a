"""Gives each carry and each of the `ys` its storage class, and deals it out to a team."""

import math
from collections.abc import Collection
from dataclasses import replace

from jaxfuse.ir.affine import ZERO, along
from jaxfuse.ir.hierarchy import Storage
from jaxfuse.planner import limits
from jaxfuse.planner.analyse.facts import Facts
from jaxfuse.planner.analyse.slices import Slices
from jaxfuse.planner.graph.loops import Carried, LoopNode
from jaxfuse.planner.graph.nodes import Var
from jaxfuse.planner.mapping.layout import Layout
from jaxfuse.planner.mapping.mapping import Coordinates, Placement
from jaxfuse.planner.mapping.teams import Team
from jaxfuse.planner.rules.indexing import scatter_batch_dims, scattered_places, window_sizes


def placements(layout: Layout, team: Team, longest_unrolled: float) -> dict[Var, Placement]:
    placed = {y.whole: _dealt(layout, team, y.whole, Storage.GLOBAL) for y in layout.loop.ys}
    for loop in layout.loop.nest():
        for carry in (carry for carry in loop.carries if carry.current not in placed):
            placement = _in_place(layout, team, loop, carry)
            placement = placement or _rewritten(layout, team, loop, carry, longest_unrolled)
            placed |= _with_borrowers(layout.facts, carry, placement)
    return placed


def shortest_unrolled(layout: Layout, team: Team) -> int:
    """The least that a mapping can unroll. A team publishes its state from registers."""
    if not team.sides:
        return limits.SHORT_DOMAIN
    state = placements(layout, team, math.inf).values()
    return max([limits.TEAM_DOMAIN, *(x.held for x in state if x.storage is Storage.REGISTERS)])


def carried_values(layout: Layout) -> int:
    """Of one thread that has no team."""
    carried = (carry.current for carry in layout.loop.all_carries())
    return sum(_dealt(layout, Team(), var, Storage.REGISTERS).held for var in carried)


def _dealt(
    layout: Layout, team: Team, var: Var, storage: Storage, whole: Collection[int] = ()
) -> Placement:
    """The dimensions in `whole` are not dealt out."""
    dims = layout.dimensions[var]
    free = {d: x for d, x in dims.items() if x not in layout.coordinate and d not in whole}
    dealt = team.deal(free)
    coordinates: Coordinates = tuple(
        dealt.get(d) or layout.coordinate.get(dims[d]) if d in dims else ZERO
        for d in range(len(var.shape))
    )
    return Placement(storage, var.shape, coordinates)


def _rewritten(
    layout: Layout, team: Team, loop: LoopNode, carry: Carried, longest_unrolled: float
) -> Placement:
    """The place of a carry that each step writes whole."""
    # A team leaves a while loop together, so each thread needs all of its predicate.
    stopping = range(len(loop.control.predicate.shape) if loop.control.predicate else 0)
    found = _dealt(layout, team, carry.current, Storage.REGISTERS, stopping)
    return found if found.held <= longest_unrolled else replace(found, storage=Storage.LOCAL)


def _in_place(layout: Layout, team: Team, loop: LoopNode, carry: Carried) -> Placement | None:
    """That of one which is written a slice at a time, as by `y.at[i].set(x)`, if that pays."""
    if not (slices := layout.facts.slices.get(carry)):
        return None
    undealt = {*range(_predicate_rank(loop)), *_sliced_dims(slices)}
    whole = _dealt(layout, team, carry.current, Storage.LOCAL, undealt)
    if not _pays_in_place(whole, slices) or not _can_lend(loop, whole, slices):
        return None
    # Lanes that share an array cannot wait for each other, so to read it each needs a copy.
    is_private = all(along(axis) in whole.coordinates for axis in layout.lanes)
    may_share = not slices.is_read_back and not slices.borrowers and not layout.votes
    in_result = loop is layout.loop and carry.is_used and (is_private or may_share)
    storage = Storage.GLOBAL if in_result else Storage.LOCAL
    return replace(whole, storage=storage, updates=slices.updates)


def _with_borrowers(facts: Facts, carry: Carried, placement: Placement) -> dict[Var, Placement]:
    placed = {carry.current: placement}
    if placement.updates is not None:
        for inner, slices in facts.slices[carry].borrowers.items():
            lent = replace(placement, updates=slices.updates, lender=carry.current)
            placed |= _with_borrowers(facts, inner, lent)
    return placed


def _pays_in_place(whole: Placement, slices: Slices) -> bool:
    """Whether a step writes a small part of a large array, at one place for all its lanes."""
    updates = slices.all_updates
    written = sum(
        scattered_places(u) * math.prod(whole.own_extents(window_sizes(u))) for u in updates
    )
    own = whole.own(range(len(whole.shape)))
    is_batched = any(d in own for u in updates for d in scatter_batch_dims(u))
    return whole.held > max(limits.FEW_VALUES, 2 * written) and not is_batched


def _can_lend(loop: LoopNode, whole: Placement, slices: Slices) -> bool:
    """Not if a thread runs a step for some of its lanes only: a borrower would write to all."""
    return not slices.borrowers or None not in whole.coordinates[: _predicate_rank(loop)]


def _predicate_rank(nest: LoopNode) -> int:
    predicates = filter(None, (each.control.predicate for each in nest.nest()))
    return max((len(predicate.shape) for predicate in predicates), default=0)


def _sliced_dims(slices: Slices) -> set[int]:
    """Those along which some update writes only a part."""
    boxes = (zip(window_sizes(u), u.output.shape, strict=True) for u in slices.all_updates)
    return {d for box in boxes for d, (size, extent) in enumerate(box) if size < extent}
