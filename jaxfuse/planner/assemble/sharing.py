"""How the threads of a team get at each other's values: through shared memory, and by shuffles."""

from collections.abc import Mapping, Sequence

from jaxfuse.ir.affine import Affine, Position, along
from jaxfuse.ir.hierarchy import Scope
from jaxfuse.ir.values import (
    NO_DATA,
    Monoid,
    Published,
    SharedBuffer,
    Store,
    Value,
    axes_of,
    steps_in,
)
from jaxfuse.planner.mapping.mapping import Placement
from jaxfuse.planner.mapping.teams import Side, Team, padded
from jaxfuse.planner.rules.values import Values


def publish(team: Team, shape: Sequence[int], elements: Mapping[Position, Value]) -> Published:
    """An array of this shape, of which each thread has some `elements`."""
    dtype = next(iter(elements.values())).dtype
    axes = frozenset().union(*(x.axes for x in elements.values())).difference(team.axes)
    buffer = SharedBuffer(padded(shape, dtype), dtype, axes - steps_in(axes))
    stores = tuple(Store(buffer, at, x, axes | axes_of(at)) for at, x in elements.items())
    return Published(NO_DATA, axes, buffer, stores)


class Neighbours:
    """Reads the elements of an array that other threads have in their registers.

    The array is published when that is first needed. A stencil publishes slot by slot, and so only
    the ends of each thread's stretch.
    """

    def __init__(
        self, values: Values, team: Team, placement: Placement, elements: Mapping[Position, Value]
    ) -> None:
        self.values, self.team, self.placement, self.elements = values, team, placement, elements
        self._published: dict[Position | None, Published] = {}  # by slot, or with None whole

    def __call__(self, position: Position) -> Value:
        placement, dealt = self.placement, self.placement.dealt
        found = {d: cyclic.locate(position[d]) for d, cyclic in dealt.items()}
        slot = placement.own(found[d][1] if d in dealt else c for d, c in enumerate(position))
        if self.team.is_blocked and (own := placement.at(slot)) in self.elements:
            threads = [cyclic.side.threads for cyclic in dealt.values()]
            part = {tuple(cyclic.side.index for cyclic in dealt.values()): self.elements[own]}
            return self._load(slot, threads, part, tuple(thread for thread, _ in found.values()))
        whole = {placement.own(at): value for at, value in self.elements.items()}
        return self._load(None, placement.own(placement.shape), whole, placement.own(position))

    def _load(
        self,
        slot: Position | None,
        shape: Sequence[int],
        part: Mapping[Position, Value],
        at: Position,
    ) -> Value:
        if slot not in self._published:
            self._published[slot] = publish(self.team, shape, part)
        return self.values.load(self._published[slot].buffer, at, self._published[slot])


def team_total(
    values: Values, team: Team, monoid: Monoid, own: Value, sides: Sequence[Side]
) -> Value:
    """The totals of the threads along some sides, as one. Each of those threads gets it.

    A grid has too many warps for each thread to load all their totals, and a plan does not show
    which threads share a block. So that is left to `codegen.lowering.across_warps`.
    """
    if team.scope is Scope.GRID:
        return values.reduce(monoid, own, frozenset(axis for side in sides for axis in side.axes))
    if within := frozenset(side.within for side in sides if side.within.extent > 1):
        own = values.reduce(monoid, own, within)
    major, *others = team.sides
    if major not in sides or major.warps.extent == 1:
        return own
    kept = [side for side in others if side not in sides and side.within in own.axes]
    row, warps = [side.index for side in kept], major.warps
    totals = publish(
        team, [*(side.threads for side in kept), warps.extent], {(*row, along(warps)): own}
    )
    loads = [values.load(totals.buffer, (*row, Affine(n)), totals) for n in range(warps.extent)]
    return values.by_halves(monoid, loads)
