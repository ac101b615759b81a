"""Lists the mappings of a loop: for each team that could run it, unrolled and with inner loops."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from jaxfuse.ir.affine import ZERO, Affine, Axis, Step, along
from jaxfuse.ir.gpu import Gpu
from jaxfuse.ir.hierarchy import Scope, Storage
from jaxfuse.ir.plan import extent_of
from jaxfuse.planner import limits
from jaxfuse.planner.analyse.axes import Dimension, Role
from jaxfuse.planner.analyse.facts import Facts
from jaxfuse.planner.analyse.slices import Slices
from jaxfuse.planner.graph.loops import Carried, LoopNode
from jaxfuse.planner.graph.nodes import Var
from jaxfuse.planner.graph.votes import is_vote
from jaxfuse.planner.mapping.mapping import Coordinates, Mapping, Placement, Team, time_of
from jaxfuse.planner.rules.indexing import batch_dims, scattered_places, window_sizes
from jaxfuse.planner.rules.reductions import Reduction

WARP_EXTENTS = range(8, 129)  # of a reduced dimension that the threads of a warp can share
FEW = 16  # elements that a thread keeps in registers without a second thought
UNBOUNDED = (1 << 31) - 1


def candidates(loop: LoopNode, facts: Facts, gpu: Gpu) -> Iterator[Mapping]:
    """The smallest team first. Each is a proposal, which `phases` works out and checks."""
    for spread in (None, *_shared_dimension(loop, facts)):
        for layout in _layouts(loop, facts, spread):
            team = _team(layout, facts, spread, gpu)
            for longest_unrolled in (math.inf, limits.SHORT_DOMAIN):
                state = layout.placements(longest_unrolled)
                yield Mapping(
                    team, layout.lanes, layout.steps, state, longest_unrolled, layout.votes
                )


def _layouts(loop: LoopNode, facts: Facts, spread: Dimension | None) -> Iterator["_Layout"]:
    """More threads can share out a large state, at the price of each computing some of it again."""
    yield (frugal := _Layout(loop, facts, spread, may_repeat=False))
    if frugal.carried_values() > 2 * FEW:
        wide = _Layout(loop, facts, spread, may_repeat=True)
        if extent_of(wide.lanes) > extent_of(frugal.lanes):
            yield wide


def _state_of(loop: LoopNode) -> list[Var]:
    carried = (carry.current for each in loop.nest() for carry in each.carries)
    return [*carried, *(y.whole for y in loop.ys)]


def _shared_dimension(loop: LoopNode, facts: Facts) -> list[Dimension]:
    """The longest that a warp can share. Its threads stay in step, so there is no while loop."""
    if any(each.control.predicate for each in loop.nest()):
        return []
    dimensions = (found for var in _state_of(loop) for found in facts.dimensions[var].values())
    reduced = [d for d in dimensions if d.role is Role.REDUCED and d.extent in WARP_EXTENTS]
    return sorted(reduced, key=lambda found: -found.extent)[:1]


def _team(layout: "_Layout", facts: Facts, spread: Dimension | None, gpu: Gpu) -> Team:
    if spread is None:
        return Team()
    places = {n.output: facts.swept_by(Reduction(n)).index(spread) for n in spread.reduced_by}
    threads = gpu.team_threads(extent_of(layout.lanes), spread.extent)
    return Team(Scope.WARP, threads, layout.row, places)


class _Layout:
    """Gives each dimension of the state a coordinate, or leaves all of it to each thread."""

    def __init__(
        self, loop: LoopNode, facts: Facts, spread: Dimension | None, may_repeat: bool
    ) -> None:
        self.loop, self.facts = loop, facts
        self.steps: dict[Var, Axis] = {}
        self._number_steps(loop, (Axis if loop.is_map else Step)(loop.control.length or UNBOUNDED))
        # A dimension of `ys` that no state flows along is a class by itself.
        self.dimensions = {
            var: {
                d: facts.dimensions[var].get(d) or Dimension(n)
                for d, n in enumerate(var.shape)
                if n > 1
            }
            for var in _state_of(loop)
        }
        self.of_state = {d for var in self.dimensions for d in facts.dimensions[var].values()}
        self.coordinate: dict[Dimension, Affine] = {}
        step = self.steps[loop.control.count]
        for y in loop.ys if step.extent > 1 else ():
            self.coordinate[self.dimensions[y.whole][0]] = time_of(loop, step)
        for found in self.of_state:
            if scan := found.time_of:
                self.coordinate[found] = time_of(scan, self.steps[scan.control.count])
        self.row = Axis(spread.extent) if spread else None
        if spread and self.row:
            self.coordinate[spread] = along(self.row)
        self.flags = {vote.output: vote.inputs[0] for vote in loop.operations() if is_vote(vote)}
        self.lanes = (*([step] if loop.is_map else []), *self._choose_lanes(may_repeat))
        self.votes = {vote: self._own_terms(vote) for vote in self.flags}

    def _number_steps(self, loop: LoopNode, step: Axis) -> None:
        self.steps[loop.control.count] = step
        for inner in (node for node in loop.body if isinstance(node, LoopNode)):
            parent = step if isinstance(step, Step) else None
            self._number_steps(inner, Step(inner.control.length or UNBOUNDED, parent))

    # ---- Lanes ----

    def _choose_lanes(self, may_repeat: bool) -> tuple[Axis, ...]:
        """The batch dimensions of the widest array. Those of others join them where they can."""

        def worth_a_lane(var: Var) -> list[Dimension]:
            return [d for d in self._free(var) if d in self.of_state or d.extent > FEW]

        widest = max(map(worth_a_lane, self.dimensions), key=_extent, default=[])
        widest = [d for d in widest if may_repeat or not self._only_repeats(d, widest)]
        axes = tuple(Axis(found.extent) for found in widest)
        self.coordinate |= zip(widest, map(along, axes), strict=True)
        # Two dimensions of one array on one lane would leave the threads only its diagonal.
        voted = (self.facts.dimensions.get(flags, {}) for flags in self.flags.values())
        arrays = [*self.dimensions.values(), *voted]
        for found in dict.fromkeys(d for var in self.dimensions for d in self._free(var)):
            holders = (dims.values() for dims in arrays if found in dims.values())
            beside = {self.coordinate.get(other) for dims in holders for other in dims}
            matches = (along(axis) for axis in axes if axis.extent == found.extent)
            if match := next((match for match in matches if match not in beside), None):
                self.coordinate[found] = match
        return axes

    def _free(self, var: Var) -> list[Dimension]:
        dimensions = self.dimensions[var].values()
        return [d for d in dimensions if d.role is Role.BATCH and d not in self.coordinate]

    def _only_repeats(self, found: Dimension, lanes: Sequence[Dimension]) -> bool:
        """Whether each thread along a dimension would compute some lane's state all over again.

        With a state `[lanes]` and its 3 derivatives `[lanes, 3]`, three threads would each have it.
        """
        others = (set(self.dimensions[carry.current].values()) for carry in self.loop.carries)
        return any(found not in dims and not dims.isdisjoint(lanes) for dims in others)

    def _own_terms(self, vote: Var) -> Coordinates:
        """A thread's part of the flags in a vote."""
        flags = self.flags[vote]
        lanes, coordinates = [*map(along, self.lanes[self.loop.is_map :])], list[Affine | None]()
        for d, extent in enumerate(flags.shape):
            if found := self.facts.dimensions.get(flags, {}).get(d):
                coordinate = self.coordinate.get(found)
            else:  # no state flows along it, as in `i < lengths`
                may_match = vote in self.facts.divisible_votes and flags.shape.count(extent) == 1
                coordinate = self._common_to(extent) if may_match else None
            coordinates.append(coordinate if coordinate in lanes else None)
        return tuple(coordinates)

    def _common_to(self, extent: int) -> Affine | None:
        """The coordinate of all carried dimensions of an extent, if they have the same."""
        carries = (carry for loop in self.loop.nest() for carry in loop.carries)
        alike = (
            d for c in carries for d in self.dimensions[c.current].values() if d.extent == extent
        )
        coordinates = set(map(self.coordinate.get, alike))
        return coordinates.pop() if len(coordinates) == 1 else None

    # ---- Storage classes ----

    def placements(self, longest_unrolled: float) -> dict[Var, Placement]:
        placed = {y.whole: self._placed(y.whole, Storage.GLOBAL) for y in self.loop.ys}
        for loop in self.loop.nest():
            for carry in (carry for carry in loop.carries if carry.current not in placed):
                placed |= self._with_borrowers(carry, self._of_carry(loop, carry, longest_unrolled))
        return placed

    def _with_borrowers(self, carry: Carried, placement: Placement) -> dict[Var, Placement]:
        placed = {carry.current: placement}
        if placement.updates is not None:
            for inner, slices in self.facts.slices[carry].borrowers.items():
                lent = replace(placement, updates=slices.updates, lender=carry.current)
                placed |= self._with_borrowers(inner, lent)
        return placed

    def carried_values(self) -> int:
        carries = (carry for loop in self.loop.nest() for carry in loop.carries)
        return sum(self._placed(carry.current, Storage.REGISTERS).held for carry in carries)

    def _placed(self, var: Var, storage: Storage) -> Placement:
        dims = self.dimensions[var]
        coordinates: Coordinates = tuple(
            self.coordinate.get(dims[d]) if d in dims else ZERO for d in range(len(var.shape))
        )
        return Placement(storage, var.shape, coordinates)

    def _of_carry(self, loop: LoopNode, carry: Carried, longest_unrolled: float) -> Placement:
        whole, slices = self._placed(carry.current, Storage.REGISTERS), self.facts.slices.get(carry)
        if not slices or not _pays_in_place(whole, slices) or not _can_lend(loop, whole, slices):
            return (
                whole if whole.held <= longest_unrolled else replace(whole, storage=Storage.LOCAL)
            )
        # Lanes that share an array cannot wait for each other, so to read it each needs a copy.
        is_private = all(along(axis) in whole.coordinates for axis in self.lanes)
        may_share = not slices.is_read_back and not slices.borrowers and not self.votes
        in_result = loop is self.loop and carry.is_used and (is_private or may_share)
        return replace(
            whole, storage=Storage.GLOBAL if in_result else Storage.LOCAL, updates=slices.updates
        )


def _pays_in_place(whole: Placement, slices: Slices) -> bool:
    """Whether a step writes a small part of a large array, at one place for all its lanes."""
    updates = slices.all_updates
    written = sum(scattered_places(u) * math.prod(whole.own(window_sizes(u))) for u in updates)
    is_batched = any(whole.coordinates[d] is None for u in updates for d in batch_dims(u))
    return whole.held > max(FEW, 2 * written) and not is_batched


def _can_lend(loop: LoopNode, whole: Placement, slices: Slices) -> bool:
    """Not if a thread runs a step for some of its lanes only: a borrower would write to all."""
    predicates = filter(None, (each.control.predicate for each in loop.nest()))
    rank = max((len(predicate.shape) for predicate in predicates), default=0)
    return not slices.borrowers or None not in whole.coordinates[:rank]


def _extent(dimensions: Iterable[Dimension]) -> int:
    return math.prod(found.extent for found in dimensions)
